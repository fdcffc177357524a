"""Explains one prediction, by a class activation map, attention maps and similar images."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..datasets.transforms import Crop
from ..features.batching import normalize_crops
from ..images import ImageSource, decode_image
from ..models import RefinementClassifier, contract
from ..models.heads.base_heads import MULTI_LABEL_THRESHOLD
from ..models.inference import InferenceOutput
from ..ops import RoiRefinement
from .closed_form import get_ood_detector
from .predictor import Prediction, Predictor

_CHANNEL_COUNT = 3
_MAX_EXPLAINED_LABELS = 4
_NEIGHBOUR_COUNT = 3
_NEIGHBOUR_SIDE = 400


class Neighbour(NamedTuple):
    """A similar training image, with its ``(H, W, 3)`` RGB bytes."""

    path: str
    class_name: str
    image: np.ndarray


@dataclass
class Explanation:
    """Holds the explanation of one prediction. Each map has any size, and covers the crop.

    Attributes:
        image: The ``(H, W, 3)`` RGB bytes of the whole image.
        crop: The network's input, and its window in the image.
        prediction: The three most probable classes, or every class of a multi-label model.
        class_activation: The evidence for the most probable class.
        heat_maps: By caption, the evidence for a multi-label model's other predicted classes, and
            the necks' attention maps.
        channels: The strongest feature channels, by index, if they were requested.
        refinement: The regions of the ROI refinement pass, if the model has one.
        zoomed: The RGB bytes of that pass's input.
        neighbours: The most similar training images that are still on disk.
    """

    image: np.ndarray
    crop: Crop
    prediction: Prediction
    class_activation: np.ndarray
    heat_maps: dict[str, np.ndarray] = field(default_factory=dict)
    channels: dict[int, np.ndarray] = field(default_factory=dict)
    refinement: RoiRefinement | None = None
    zoomed: np.ndarray | None = None
    neighbours: list[Neighbour] = field(default_factory=list)


@torch.no_grad()
def explain(predictor: Predictor, source: ImageSource, channels: bool = False) -> Explanation:
    """Explain the predicted class of an image, by the network's first pass.

    Args:
        predictor: The model.
        source: The image.
        channels: Add the maps of the strongest feature channels.

    Returns:
        The prediction, with the maps and neighbours that this model can give.
    """
    network: Any = predictor.network
    graph = predictor.inference_model
    image = predictor.preprocessing.load(source)
    crop = predictor.preprocessing.crop(image)
    inputs = normalize_crops(network, [crop.pixels])
    maps = contract.extract_backbone_maps(network, inputs)
    necks = contract.list_necks(network)
    stages = [maps]  # The input of each neck, and then of the head.
    for neck in necks:
        stages.append(neck(stages[-1]))
    feats = stages[-1]
    is_single_pass = contract.is_single_pass(network)
    if is_single_pass and graph.ends_in_linear_classifier:  # This saves a pass of the backbone.
        output = graph.classify_embeddings(network.head.pre_logits(feats))
    else:
        output = graph(inputs)
    row: Any = [None if column is None else column[0].cpu() for column in output]
    top_k = predictor.resolve_top_k(None, default=3)
    prediction = predictor.build_prediction(InferenceOutput(*row), top_k)
    labels = output.logits[0].argsort(descending=True, stable=True).tolist()
    map_stage = _find_last_map_stage(network.head, stages)
    compute_activation = functools.partial(
        _compute_class_activation, network.head, necks[map_stage:], stages[map_stage]
    )
    activation = compute_activation(labels[0])
    result = Explanation(image[..., ::-1], crop, prediction, activation)
    if output.embeddings is not None:
        result.neighbours = _find_neighbours(predictor, output.embeddings)

    if predictor.is_multi_label:
        for label in labels[1:_MAX_EXPLAINED_LABELS]:
            if output.probabilities[0, label] >= MULTI_LABEL_THRESHOLD:
                caption = f"Evidence for {predictor.classes[label]}"
                result.heat_maps[caption] = compute_activation(label)
    for neck, neck_inputs in zip(necks, stages, strict=False):
        if isinstance(neck, contract.HasHeatMaps):
            for caption, batch in neck.heat_maps(neck_inputs).items():
                result.heat_maps[caption] = batch[0].cpu().numpy()
    if channels and stages[map_stage][-1].ndim == 4:
        gated = stages[map_stage][-1][0].relu().cpu()
        strongest = gated.mean((1, 2)).argsort(descending=True)[:_CHANNEL_COUNT]
        result.channels = {channel: gated[channel].numpy() for channel in strongest.tolist()}
    if isinstance(network, RefinementClassifier) and not is_single_pass:
        result.refinement = RoiRefinement(
            *(tensor.cpu() for tensor in network.compute_refinement(inputs))
        )
        mean = network.data_preprocessor.mean.cpu()
        std = network.data_preprocessor.std.cpu()
        zoomed = (result.refinement.view[0] * std + mean).round().clamp(0, 255)
        result.zoomed = zoomed.permute(1, 2, 0).byte().numpy()
    return result


def _find_neighbours(predictor: Predictor, embeddings: Tensor) -> list[Neighbour]:
    detector = get_ood_detector(predictor.record.evaluation)
    if detector is None:
        return []
    images = predictor.record.metadata.images
    # Some of the nearest images may no longer be on disk.
    indices = detector.find_nearest(embeddings, 4 * _NEIGHBOUR_COUNT)[0][0].tolist()
    paths = ((index, images.find_training_file(index)) for index in indices)
    neighbours = (
        Neighbour(path, str(images.train[index].label), decode_image(path, _NEIGHBOUR_SIDE))
        for index, path in paths
        if path
    )
    return list(itertools.islice(neighbours, _NEIGHBOUR_COUNT))


def _find_last_map_stage(head: nn.Module, stages: list[contract.FeatureMaps]) -> int:
    """Return the index of the last stage in which no neck has pooled what the head reads."""
    indices = head.pooled_maps if isinstance(head, contract.PoolsSeveralMaps) else [-1]
    if all(stages[-1][index].ndim == 4 for index in indices):
        return len(stages) - 1
    earlier = [index for index, feats in enumerate(stages[:-1]) if feats[-1].ndim == 4]
    return max(earlier, default=0)


def _compute_class_activation(
    head: nn.Module, necks: list[nn.Module], feats: contract.FeatureMaps, label: int
) -> np.ndarray:
    """Compute HiResCAM (Draelos and Carin, 2020), summed over the maps that are pooled.

    ``feats`` is the input of ``necks``, which are those between the last maps and ``head``.
    Grad-CAM averages each channel's gradient over positions, which suits only average pooling: on
    the bilinear head it highlights the background.
    """
    indices = [len(feats) - 1]
    if isinstance(head, contract.PoolsSeveralMaps) and not necks:
        indices = list(head.pooled_maps)
    inputs = list(feats)
    with torch.enable_grad():
        for index in indices:
            inputs[index] = inputs[index].detach().requires_grad_()
        targets = [inputs[index] for index in indices]
        head_inputs = tuple(inputs)
        for neck in necks:
            head_inputs = neck(head_inputs)
        logit = head(head_inputs)[0, label]
        # A classifier on the class token uses no map, and gets zero gradients.
        gradients = torch.autograd.grad(logit, targets, materialize_grads=True)
    grid = max(target.shape[2:] for target in targets)
    total = torch.zeros(grid)
    for gradient, target in zip(gradients, targets, strict=True):
        evidence = (gradient * target).sum(1, keepdim=True).cpu()
        total += (
            F.interpolate(evidence, grid, mode="bilinear")[0, 0] * evidence.numel() / grid.numel()
        )
    return total.relu().numpy()
