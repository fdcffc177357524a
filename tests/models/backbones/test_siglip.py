import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torch import nn

from dakb_mm.models import TimmFeatures
from dakb_mm.models.backbones import siglip

SIZES = {"depth": 1, "embed_dim": 64, "num_heads": 1, "img_size": 32, "patch_size": 8}


def test_attention_pool_is_the_gate_and_its_result_is_the_class_token():
    backbone = TimmFeatures(
        siglip.MODEL_NAME, class_token=True, class_attention=True, timm_options=SIZES
    )
    timm_model = timm.create_model("vit_base_patch16_siglip_224", act_layer="gelu_tanh", **SIZES)
    nn.init.normal_(timm_model.attn_pool.q.weight)
    backbone.net.model.load_state_dict(timm_model.state_dict(), strict=False)
    backbone.net.pool.load_state_dict(timm_model.attn_pool.state_dict())
    images = torch.randn(2, 3, 32, 32)
    token, gate, _ = backbone.eval()(images)
    torch.testing.assert_close(token.flatten(1), timm_model.eval()(images))

    pool = timm_model.double().attn_pool
    keys = pool.kv(timm_model.forward_features(images.double()))[..., :64]
    expected = 16 * (keys @ pool.q(pool.latent)[0, 0] / 8).softmax(1)
    torch.testing.assert_close(gate.flatten(1).double(), expected, atol=1e-4, rtol=1e-4)


def test_text_tower_equals_a_float64_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kwargs = {"activation": nn.GELU("tanh"), "layer_norm_eps": 1e-6, "norm_first": True}
    block = nn.TransformerEncoderLayer(64, 1, 256, 0, batch_first=True, **kwargs).double()
    norm = nn.LayerNorm(64, 1e-6).double()
    head = nn.Linear(64, 64).double()
    token_embeddings, position_embeddings = torch.randn(2, 64, 64, dtype=torch.float64)
    layers = {"layer_norm1": block.norm1, "layer_norm2": block.norm2, "mlp.fc1": block.linear1}
    layers |= {"mlp.fc2": block.linear2, "self_attn.out_proj": block.self_attn.out_proj}
    layers = {f"encoder.layers.0.{name}": layer for name, layer in layers.items()}
    layers |= {"final_layer_norm": norm, "head": head}
    stored = {}
    for name, layer in layers.items():
        for suffix, tensor in layer.state_dict().items():
            stored[f"{name}.{suffix}"] = tensor
    for suffix in ("weight", "bias"):
        projections = getattr(block.self_attn, f"in_proj_{suffix}").chunk(3)
        for role, tensor in zip("qkv", projections, strict=True):
            stored[f"encoder.layers.0.self_attn.{role}_proj.{suffix}"] = tensor
    stored["embeddings.token_embedding.weight"] = token_embeddings
    stored["embeddings.position_embedding.weight"] = position_embeddings
    stored = {f"text_model.{name}": tensor.float() for name, tensor in stored.items()}
    safetensors.torch.save_file(stored | {"logit_scale": torch.tensor([2.0])}, "model.safetensors")
    monkeypatch.setattr(siglip, "hf_hub_download", lambda _, name: name)

    tokens = torch.randint(64, (3, 64))
    expected = (
        F.normalize(head(norm(block(token_embeddings[tokens] + position_embeddings)[:, -1])))
        * torch.e**2
    )
    result = siglip.encode_text(siglip._load_tower("text_model"), tokens)
    torch.testing.assert_close(result.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "words"),
    [("014.Indigo_Bunting", "indigo bunting"), ("Audi S4 2012", "audi s4 2012"), ("7", "7")],
)
def test_class_name_is_normalized_in_the_prompt(name, words):
    assert siglip.build_prompt(name) == f"a photo of a {words}"
