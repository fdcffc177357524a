"""Any timm model as a backbone."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from typing import Any

import timm
import torch
import torch.nn.functional as F
from mmengine.model import BaseModule, initialize
from mmpretrain.registry import MODELS
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models._features import FeatureListNet
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...ops.int8 import Int8LinearMode
from ...ops.precision import disable_autocast
from ...ops.resizing import PortableResizeMode
from ...utils.errors import UserError, require_at_least
from ..utils.feature_maps import FeatureMaps
from . import siglip
from .pretrained import (
    IS_CHECKPOINT_EXPECTED,
    SkipInitMode,
    find_pretrained_init,
    get_float_state,
    read_init_weights,
    read_timm_config,
    require_no_missing_keys,
    require_timm_name,
    resolve_weight_source,
    wrap_load_errors,
)
from .timm_adapters import (
    RECORDABLE_FAMILIES,
    AttentionRecorder,
    NormedFeatures,
    PooledFeatures,
    compute_parameter_depths,
    enable_fused_attention,
    forward_with_checkpointing,
)

# By timm source module: the arguments that make a model accept any input size.
_DYNAMIC_SIZE_KWARGS = {
    ("vision_transformer", "deit", "eva"): {"dynamic_img_size": True, "dynamic_img_pad": True},
    ("swin_transformer", "swin_transformer_v2"): {"strict_img_size": False},
}
_PROBE_SIZE = 224
_IMAGENET_STATISTICS = 255 * torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])
# The name of an optional buffer; see ``TimmFeatures.set_input_statistics``.
STATISTICS_BUFFER = "target_statistics"


@MODELS.register_module()
class TimmFeatures(BaseModule):
    """timm backbone, which returns a tuple of ``(B, C, h, w)`` feature maps for any architecture.

    The constructor loads the pretrained weights, as that of MMPretrain's ``TIMMBackbone`` does.

    Args:
        model_name: A timm name, such as ``'vgg16.tv_in1k'``, or ``'hf-hub:OWNER/NAME'`` or
            ``'local-dir:PATH'`` for a model in timm's format.
        pretrained: Start from timm's weights for that name.
        checkpoint_path: Start from this local file of timm weights instead.
        out_indices: timm's feature stages. The default is the last one (for VGG, the one before
            its final pool).
        last_stride: 1 doubles the last map's height and width, by dilation. For ResNet, ConvNeXt
            and other networks that take timm's ``output_stride``.
        grad_checkpointing: Recompute activations in the backward pass, to save memory.
        frozen: Never train it, batch-norm statistics included.
        class_token: Put a ViT's class token before the maps, as ``(B, C, 1, 1)``. It has no effect
            on a network without one.
        timm_options: More arguments for ``timm.create_model``, such as ``drop_path_rate``.
        class_attention: Put the class token's attention in the last map's block just before that
            map, as ``(B, 1, h, w)`` with a mean of 1, for ``AttentionWeighting``. A network that
            has no class token gives ``(B, 1, 1, 1)`` ones.
        frozen_stages: Never train the stem and this many of timm's coarse groups after it, which
            are a ResNet's stages or a ViT's blocks. -1 freezes nothing.
        norm_eval: Do not update the batch-norm statistics.
        attention_pool: In a ViT that has an attention pool and no class token, such as SigLIP, use
            the pool's output and attention in place of the class token's.
        int8: Allow int8 linear layers in frozen passes on a CPU. They suit a ViT.
        timm_config: The config read from the hub or the local directory. A checkpoint records it,
            so that it loads without that source.
        init_cfg: mmengine's. ``Pretrained`` takes the place of ``pretrained``, and names a
            checkpoint of a model with this backbone.

    Attributes:
        out_channels: Channels of each map.
        mean, std: The weights' RGB input statistics, on a scale of 0 to 255.
        reads_names: Whether the first map is a SigLIP image embedding, for zero-shot prediction.
        lacks_weights: Whether it was built for a checkpoint that has not supplied its weights.
    """

    target_statistics: Tensor | None
    runs_in_int8 = False
    _is_exported = False

    def __init__(
        self,
        model_name: str,
        pretrained: bool = False,
        checkpoint_path: str | None = None,
        out_indices: int | Sequence[int] | None = None,
        last_stride: int = 2,
        grad_checkpointing: bool = False,
        timm_options: dict | None = None,
        frozen: bool = False,
        class_token: bool = False,
        class_attention: bool = False,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        attention_pool: bool = True,
        int8: bool = False,
        timm_config: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        config = timm_config or read_timm_config(model_name) or {"architecture": model_name}
        self.architecture = config["architecture"]
        require_timm_name(self.architecture)
        if not isinstance(pretrained, bool):
            raise UserError("pretrained is True or False; give a weight file as checkpoint_path")
        if last_stride not in (1, 2):
            raise UserError(f"last_stride must be 1 or 2, not {last_stride!r}")
        self._pretrained_init = find_pretrained_init(init_cfg)
        if init_cfg and (checkpoint_path or (pretrained and not self._pretrained_init)):
            raise UserError(
                "init_cfg contradicts the backbone's pretrained=True or checkpoint_path: remove one"
            )
        self._is_pretrained = bool(pretrained or checkpoint_path or self._pretrained_init)
        self.model_name = model_name
        self.checkpoint_path = checkpoint_path
        self.last_stride = last_stride
        self.int8 = int8
        self._input_cfg = config.get("traits", {})

        if out_indices is None:
            out_indices = -2 if self._is_in_family("vgg") else -1
        self.out_indices = (out_indices,) if isinstance(out_indices, int) else tuple(out_indices)
        self._model_kwargs: dict[str, Any] = dict(config.get("model_args", {}))
        if last_stride == 1:
            self._model_kwargs["output_stride"] = 16
        keeps_pool = attention_pool and (class_token or class_attention)
        has_dynamic_size = False
        for families, size_kwargs in _DYNAMIC_SIZE_KWARGS.items():
            if self._is_in_family(*families):
                feature_cls = PooledFeatures if keeps_pool else NormedFeatures
                self._model_kwargs.update(size_kwargs, feature_cls=feature_cls)
                has_dynamic_size = True
        self._model_kwargs.update(timm_options or {})
        try:
            with SkipInitMode() if self._is_pretrained else nullcontext():
                self.net = self._create_net()
        except (TypeError, AssertionError, IndexError, RuntimeError) as error:
            raise UserError(
                f"timm cannot build {model_name} with out_indices={self.out_indices}, "
                f"last_stride={last_stride} and timm_options={timm_options} ({error!r}): "
                "change those under model.backbone"
            ) from error

        if has_dynamic_size:
            # Swin's constructor has no argument for this.
            self.net.model.patch_embed.dynamic_img_pad = True

        self._checkpoints_stages = False
        if grad_checkpointing:
            self.set_grad_checkpointing()

        self.out_channels: list[int] = self.net.feature_info.channels()
        self._configure_class_outputs(class_token, class_attention, has_dynamic_size)

        pretrained_cfg = self.net.pretrained_cfg
        self.mean = [255 * value for value in pretrained_cfg["mean"]]
        self.std = [255 * value for value in pretrained_cfg["std"]]
        self.register_buffer(STATISTICS_BUFFER, None)
        self.fixed_size: tuple[int, int] | None = None
        if pretrained_cfg.get("fixed_input_size") and not has_dynamic_size:
            size = self._model_kwargs.get("img_size") or pretrained_cfg["input_size"][1:]
            self.fixed_size = timm.layers.to_2tuple(size)

        self.frozen = frozen
        self.norm_eval = norm_eval
        self.requires_grad_(not frozen)
        require_at_least("frozen_stages", frozen_stages, -1)
        if frozen_stages >= 0:
            self._freeze_stages(frozen_stages)
        self.train()

        self.is_init = self._is_pretrained
        self.lacks_weights = self._is_pretrained
        if self._is_pretrained and not IS_CHECKPOINT_EXPECTED.get():
            self.load_pretrained_weights()

    def _configure_class_outputs(
        self, class_token: bool, class_attention: bool, has_dynamic_size: bool
    ) -> None:
        """Enable the class token and class attention outputs, and add them to ``out_channels``."""
        names = [name for name, _ in self.net.named_parameters()]
        has_pool = has_dynamic_size and any(name.startswith("pool.") for name in names)
        has_token = has_pool or any(name.endswith("cls_token") for name in names)
        self.class_token = class_token and has_dynamic_size and has_token
        self.reads_names = self.class_token and has_pool and self.model_name == siglip.MODEL_NAME
        if self.class_token:
            self.net.with_class_token = True
            self.out_channels.insert(0, self.out_channels[-1])
        self.class_attention = class_attention
        self._records_attention = class_attention and has_token
        if class_attention:
            self.out_channels.insert(-1, 1)
        if self._records_attention:
            if not self._is_in_family(*RECORDABLE_FAMILIES):
                raise UserError(
                    f"the class token's attention cannot be read from {self.model_name}: choose a "
                    "ViT, DeiT, EVA or BEiT, or set model.backbone.class_attention=False and "
                    "model.neck=None"
                )
            enable_fused_attention(self.net)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Enable or disable recomputing activations in the backward pass."""
        if isinstance(self.net, FeatureListNet):
            self._checkpoints_stages = enable
        else:
            getattr(self.net, "model", self.net).set_grad_checkpointing(enable)

    def _freeze_stages(self, frozen_stages: int) -> None:
        depths = self.get_parameter_depths(coarse=True)
        stage_count = max(depths.values())
        if frozen_stages > stage_count:
            raise UserError(
                f"frozen_stages is {frozen_stages}, and {self.model_name} has only {stage_count}"
            )
        for name, parameter in self.net.named_parameters():
            if depths[name] <= frozen_stages:
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> "TimmFeatures":
        super().train(mode and not self.frozen)
        for layer in self.modules():
            if isinstance(layer, _BatchNorm):
                is_frozen = layer.affine and not layer.weight.requires_grad
                layer.train(self.training and not (self.norm_eval or is_frozen))
        return self

    def get_parameter_depths(self, coarse: bool = False) -> dict[str, int]:
        """Return the index of timm's block, or stage if ``coarse``, for each name in ``net``."""
        kwargs = {key: value for key, value in self._model_kwargs.items() if key != "feature_cls"}
        return compute_parameter_depths(self.net, self.architecture, kwargs, coarse)

    @cached_property
    def _block_depths(self) -> dict[str, int]:
        return self.get_parameter_depths()

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """Return a parameter's depth and the depth count, for layer-wise learning rate decay.

        The neck and the head have the last depth.
        """
        head_depth = max(self._block_depths.values()) + 1
        depth = self._block_depths.get(param_name.removeprefix(f"{prefix}net."), head_depth)
        return depth, head_depth + 1

    def _is_in_family(self, *families: str) -> bool:
        return timm.models.is_model_in_modules(self.architecture, families)

    def _create_net(self, weight_source: dict[str, Any] | None = None) -> Any:
        overlay = self._input_cfg | (weight_source or {})
        return timm.create_model(
            self.architecture,
            pretrained=weight_source is not None,
            features_only=True,
            out_indices=self.out_indices,
            **{"pretrained_cfg_overlay": overlay, **self._model_kwargs},
        )

    @cached_property
    def has_unused_parameters(self) -> bool:
        """Whether a parameter gets no gradient, which DistributedDataParallel must be told.

        timm keeps the unused later stages of some families, so the first access runs a test pass.
        """
        if self.frozen:
            return False
        was_training = self.training
        with torch.enable_grad():
            parameters = {
                name: parameter.detach().requires_grad_()
                for name, parameter in self.net.named_parameters()
            }
            size = self.fixed_size or (_PROBE_SIZE, _PROBE_SIZE)
            channels = self._model_kwargs.get("in_chans", 3)
            image = next(iter(parameters.values())).new_zeros(1, channels, *size)
            last_map = torch.func.functional_call(self.net.eval(), parameters, image)[-1]
            self.train(was_training)
            last_map.sum().backward()
        return any(parameter.grad is None for parameter in parameters.values())

    @classmethod
    def complete(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        timm_config = arguments["timm_config"] or read_timm_config(arguments["model_name"])
        return arguments | {"timm_config": timm_config}

    @classmethod
    def settings(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        # A tag selects weights, which a checkpoint replaces, and drop rates affect only training.
        options = arguments["timm_options"] or {}
        out_indices = arguments["out_indices"]
        name = (arguments["timm_config"] or {}).get("architecture", arguments["model_name"])
        return arguments | {
            "model_name": name.partition(".")[0],
            "out_indices": [out_indices] if isinstance(out_indices, int) else out_indices,
            "timm_options": {key: value for key, value in options.items() if "drop" not in key},
        }

    def prepare_export(self) -> None:
        self._is_exported = True
        self.runs_in_int8 = False

    def create_dummy_maps(self) -> FeatureMaps:
        """Return zero maps with the channels of the output, without a forward pass."""
        maps = [torch.zeros(1, channels, 8, 8) for channels in self.out_channels]
        return (maps[0][..., :1, :1], *maps[1:]) if self.class_token else tuple(maps)

    def describe(self) -> str:
        stages = ", ".join(self.net.feature_info.module_name())
        resized = f", input resized to its fixed {self.fixed_size}" if self.fixed_size else ""
        token = " with its class token" if self.class_token else ""
        channels = ", ".join(map(str, self.out_channels))
        return f"{self.model_name} at {stages}{token}{resized}, with {channels} channels"

    def set_input_statistics(self, mean: Tensor, std: Tensor) -> None:
        """Convert the inputs to the weights' mean and std, if ``mean`` and ``std`` are ImageNet's.

        Configs inherit ImageNet's values, whereas any others are the user's choice. The target of
        the conversion is a buffer, so that a checkpoint keeps the one that it was trained with.
        """
        if mean.is_meta:  # A model on the meta device has no values to compare.
            return
        actual = torch.stack([mean.flatten(), std.flatten()])
        expected = torch.tensor([self.mean, self.std])
        if _is_imagenet(actual) and expected.shape == actual.shape and not _is_imagenet(expected):
            self.target_statistics = expected

    def init_weights(self) -> None:
        # BaseModule's version would call the timm model's init_weights, which randomises it.
        if self.init_cfg and not self.is_init:
            initialize(self, self.init_cfg)
        self.is_init = True

    def apply(self, fn: Callable[[nn.Module], None]) -> "TimmFeatures":
        """Apply ``fn`` to each module, but keep pretrained weights from a parent's ``init_cfg``."""
        # mmengine sets this attribute for the duration of a model's init_weights().
        if not (self._is_pretrained and hasattr(self, "_params_init_info")):
            return super().apply(fn)
        weights = copy.deepcopy(self.net.state_dict())
        super().apply(fn)  # It still runs, so that a seed gives the other modules the same weights.
        self.net.load_state_dict(weights)
        return self

    def load_pretrained_weights(self) -> None:
        """Load the weights that ``init_cfg``, ``checkpoint_path`` or ``pretrained`` names."""
        if self._pretrained_init:
            source = self._pretrained_init["checkpoint"]
            weights = read_init_weights(self._pretrained_init)
            hint = "give init_cfg prefix='backbone', or give timm's weights as checkpoint_path"
        else:
            source = self.checkpoint_path or self.model_name
            weights = self._read_timm_weights(source)
            hint = "check timm_options"
        # LoRAModel may have wrapped some layers since the constructor ran.
        keys = {key.replace(".original_layer", ""): key for key in self.state_dict()}
        weights = {keys[key]: weights[key] for key in weights if key in keys}
        missing_keys = [key for key in self._find_missing_keys(weights) if ".lora_" not in key]
        require_no_missing_keys(missing_keys, source, self.architecture, hint)
        self.net.load_state_dict({key.removeprefix("net."): weights[key] for key in weights}, False)
        self.lacks_weights = False

    def _read_timm_weights(self, source: str) -> dict[str, Tensor]:
        # The temporary model must not advance the RNG, because a resumed run does not build it.
        with wrap_load_errors(source), torch.random.fork_rng(devices=[]):
            weight_source = resolve_weight_source(self.model_name, self.checkpoint_path)
            with SkipInitMode() as mode:
                loaded_net = self._create_net(weight_source)
        hint = "give weights of this architecture, with timm's keys and no prefix"
        require_no_missing_keys(mode.find_missing_keys(loaded_net), source, self.architecture, hint)
        return loaded_net.state_dict(prefix="net.")

    def _find_missing_keys(self, weights: dict, prefix: str = "") -> list[str]:
        shapes = {
            f"{prefix}net.{name}": tensor.shape
            for name, tensor in get_float_state(self.net).items()
        }
        return [key for key in shapes if getattr(weights.get(key), "shape", None) != shapes[key]]

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        # Under a stock runner, LoRAModel stores only its adapters.
        if any(key.startswith(prefix) and ".lora_" not in key for key in state_dict):
            missing_keys = self._find_missing_keys(state_dict, prefix)
            hint = "start from a checkpoint with the same backbone"
            require_no_missing_keys(missing_keys, "the checkpoint", self.architecture, hint)
            self.lacks_weights = False
            if self.target_statistics is not None:
                # A checkpoint without this buffer was trained without the conversion.
                state_dict.setdefault(prefix + STATISTICS_BUFFER, _IMAGENET_STATISTICS)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, images: Tensor) -> FeatureMaps:
        """Map ``(B, 3, H, W)`` to one ``(B, C, h, w)`` map for each of ``out_indices``."""
        if self.target_statistics is not None:
            mean, std = _IMAGENET_STATISTICS.to(self.target_statistics)[..., None, None]
            target_mean, target_std = self.target_statistics[..., None, None]
            images = images * (std / target_std) + (mean - target_mean) / target_std
        is_frozen = self.frozen or not torch.is_grad_enabled()
        device_type = images.device.type
        with ExitStack() as contexts:
            if self._is_exported or device_type == "mps":
                contexts.enter_context(PortableResizeMode())
            if self.runs_in_int8 and is_frozen and device_type == "cpu":
                # With int8, bfloat16 saves no time, and would make the maps depend on the CPU.
                contexts.enter_context(disable_autocast(images))
                contexts.enter_context(Int8LinearMode())
            return self._extract_maps_and_attention(images)

    def _extract_maps_and_attention(self, images: Tensor) -> FeatureMaps:
        if self.fixed_size and images.shape[-2:] != self.fixed_size:
            images = F.interpolate(images, self.fixed_size, mode="bilinear", antialias=True)
        # Convolutions are faster in this memory format, on CPUs and on tensor cores.
        images = images.contiguous(memory_format=torch.channels_last)
        if self._records_attention:
            with AttentionRecorder() as recorder:
                *other_maps, last_map = self._extract_maps(images)
            return (*other_maps, recorder.compute_weights(*last_map.shape[-2:]), last_map)
        maps = self._extract_maps(images)
        if self.class_attention:
            return (*maps[:-1], torch.ones_like(maps[-1][:, :1, :1, :1]), maps[-1])
        return maps

    def _extract_maps(self, images: Tensor) -> FeatureMaps:
        recompute = self._checkpoints_stages and torch.is_grad_enabled()
        maps = forward_with_checkpointing(self.net, images) if recompute else self.net(images)
        if getattr(self.net, "output_fmt", None) == "NHWC":
            maps = [features.permute(0, 3, 1, 2) for features in maps]
        return tuple(maps)


def _is_imagenet(statistics: Tensor) -> bool:
    has_shape = statistics.shape == _IMAGENET_STATISTICS.shape
    return has_shape and torch.allclose(statistics.float().cpu(), _IMAGENET_STATISTICS, atol=0.01)


def find_incomplete_backbones(model: nn.Module) -> list[TimmFeatures]:
    """Return the backbones built in ``skip_pretrained_weights`` that still lack their weights."""
    backbones = (module for module in model.modules() if isinstance(module, TimmFeatures))
    return [backbone for backbone in backbones if backbone.lacks_weights]


def load_missing_backbones(model: nn.Module) -> None:
    """Load the pretrained weights of each backbone that the model's checkpoint did not supply."""
    for backbone in find_incomplete_backbones(model):
        backbone.load_pretrained_weights()
