"""SigLIP from Google's checkpoint: image weights converted for timm, and the text tower."""

import functools
import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from timm.layers import get_act_layer
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from ...ops.pooling import normalize_l2

REPOSITORY = "google/siglip-base-patch16-224"
MODEL_NAME = f"hf-hub:{REPOSITORY}"
TIMM_CONFIG = {
    "architecture": "vit_base_patch16_siglip_224",
    "model_args": {"act_layer": "gelu_tanh"},
    "traits": {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
}
_HUB_TO_TIMM_NAMES = {
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.position_embedding.weight": "pos_embed",
    "encoder.layers": "blocks",
    "layer_norm1": "norm1",
    "layer_norm2": "norm2",
    "self_attn.out_proj": "attn.proj",
    "self_attn": "attn",
    "post_layernorm": "norm",
    "final_layer_norm": "norm",
    "head.probe": "attn_pool.latent",
    "head.attention.out_proj": "attn_pool.proj",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
}
_CONTEXT_LENGTH = 64
# This token both ends and pads a sequence.
_PAD_TOKEN_ID = 1
_HEAD_DIM = 64
_TEXT_BATCH_SIZE = 16


def _load_tower(tower: str) -> dict[str, Tensor]:
    """Load ``'vision_model'`` or ``'text_model'`` and the logit scale, with timm's keys."""
    weights = {}
    with safe_open(hf_hub_download(REPOSITORY, "model.safetensors"), "pt") as file:
        for stored_key in file.keys():  # noqa: SIM118  The file is not iterable.
            if stored_key.startswith(f"{tower}.") or stored_key == "logit_scale":
                key = stored_key.removeprefix(f"{tower}.")
                for hub_name, timm_name in _HUB_TO_TIMM_NAMES.items():
                    key = key.replace(hub_name, timm_name)
                weights[key] = file.get_tensor(stored_key)
    for key in [key for key in weights if "q_proj" in key]:
        projections = [weights.pop(key.replace("q_proj", f"{role}_proj")) for role in "qkv"]
        weights[key.replace("q_proj", "qkv")] = torch.cat(projections)
    return weights


def load_image_weights() -> dict[str, Tensor]:
    """Load the image tower as a state dict for timm's ViT."""
    weights = _load_tower("vision_model")
    del weights["logit_scale"]
    for suffix in ("weight", "bias"):
        query, key, value = weights.pop(f"head.attention.in_proj_{suffix}").chunk(3)
        weights[f"attn_pool.q.{suffix}"] = query
        weights[f"attn_pool.kv.{suffix}"] = torch.cat([key, value])
    weights["pos_embed"] = weights["pos_embed"][None]
    return weights


def build_prompt(class_name: str) -> str:
    """Convert a name such as ``'014.Indigo_Bunting'`` to ``'a photo of a indigo bunting'``."""
    words = re.sub(r"[\W_]+", " ", class_name.lower()).strip()
    return "a photo of a " + re.sub(r"^\d+ ", "", words)


@torch.no_grad()
def encode_class_names(class_names: Sequence[str]) -> Tensor:
    """Compute the text embedding of each class name's prompt.

    Returns:
        ``(classes, embedding_size)``. Their dot products with an L2-normalised image embedding are
        the zero-shot logits.
    """
    import sentencepiece  # Only fitting needs it.

    vocabulary_path = hf_hub_download(REPOSITORY, "spiece.model")
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=vocabulary_path)
    tokens = torch.full((len(class_names), _CONTEXT_LENGTH), _PAD_TOKEN_ID)
    for row, name in zip(tokens, class_names, strict=True):
        token_ids = tokenizer.encode(build_prompt(name))[: _CONTEXT_LENGTH - 1]
        row[: len(token_ids)] = torch.tensor(token_ids)
    weights = _load_tower("text_model")
    return torch.cat([encode_text(weights, batch) for batch in tokens.split(_TEXT_BATCH_SIZE)])


def encode_text(weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
    """Run the text tower: pre-norm blocks with no attention mask, pooled at the last token.

    Args:
        weights: The tower's tensors, with timm's keys.
        tokens: Token ids, ``(B, 64)``.

    Returns:
        ``(B, embedding_size)``, L2-normalised and then multiplied by the logit scale.
    """
    states = weights["embeddings.token_embedding.weight"][tokens] + weights["pos_embed"]
    dim = states.shape[-1]
    with torch.device("meta"):
        norm_layer = functools.partial(nn.LayerNorm, eps=1e-6)
        layers = {"act_layer": get_act_layer("gelu_tanh"), "norm_layer": norm_layer}
        block = Block(dim, dim // _HEAD_DIM, qkv_bias=True, **layers)  # type: ignore[arg-type]
    block_count = sum(key.endswith("qkv.weight") for key in weights)
    for index in range(block_count):
        block_weights = {key: weights[f"blocks.{index}.{key}"] for key in block.state_dict()}
        states = torch.func.functional_call(block, block_weights, states)
    pooled = F.layer_norm(states[:, -1], (dim,), weights["norm.weight"], weights["norm.bias"], 1e-6)
    embeddings = F.linear(pooled, weights["head.weight"], weights["head.bias"]).float()
    return normalize_l2(embeddings) * weights["logit_scale"].exp()
