"""The inference graph, which every prediction interface and the ONNX export run."""

from typing import Any, NamedTuple, Protocol

import torch
from mmpretrain.models import ClsHead, ImageClassifier, LinearClsHead, MultiLabelLinearClsHead
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from .classifiers.refinement import RefinementClassifier
from .contract import Classifier, extract_pass_embeddings, is_multi_label
from .heads.base_heads import DescriptorHead

_STANDARD_CLASSIFIERS = (ImageClassifier, RefinementClassifier)
_LINEAR_HEADS = (DescriptorHead, LinearClsHead, MultiLabelLinearClsHead)


class DetectsOOD(Protocol):
    """Flags out-of-distribution images, as ``fit.OODDetector`` does."""

    def is_ood(self, embeddings: Tensor, logits: Tensor) -> Tensor: ...


class InferenceOutput(NamedTuple):
    """The outputs of ``InferenceModel`` for a batch.

    Attributes:
        embeddings: ``(B, D)``. None if the network does not end in a linear classifier.
        logits: ``(B, C)``, before the temperature.
        probabilities: ``(B, C)``: a calibrated softmax, or a multi-label model's sigmoids.
        is_ood: ``(B,)`` booleans. None if the model has no OOD detector.
    """

    embeddings: Tensor | None
    logits: Tensor
    probabilities: Tensor
    is_ood: Tensor | None


class InferenceModel(nn.Module):
    """Maps images to embeddings, logits, calibrated probabilities and an OOD flag.

    Args:
        network: The classifier.
        temperature: The divisor of the logits. It is fitted for a softmax, so a multi-label
            network ignores it.
        ood_detector: Flags images that are unlike the training images.
        classifier: Replaces ``network.head.fc``, so that several fits can share one network.
    """

    def __init__(
        self,
        network: Classifier,
        temperature: float = 1.0,
        ood_detector: DetectsOOD | None = None,
        classifier: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.is_multi_label = is_multi_label(network)
        self.temperature = 1.0 if self.is_multi_label else temperature
        self.ood_detector = ood_detector
        self.classifier = classifier
        # Any other network computes its logits in its own way, so it is run as a whole.
        self.ends_in_linear_classifier = ood_detector is not None or (
            _inherits_method(network, "forward", _STANDARD_CLASSIFIERS)
            and _inherits_method(network.head, "forward", _LINEAR_HEADS)
        )

    def cpu(self) -> "InferenceModel":
        """Move the graph to the CPU, including the device of the network's data preprocessor."""
        # mmengine updates that device in the network's own method, which nn.Module.cpu bypasses.
        self.network.to(torch.device("cpu"))
        return super().cpu()

    def forward(self, images: Tensor, flip: bool = False) -> InferenceOutput:
        """Run the whole graph.

        Args:
            images: ``(B, 3, H, W)``, normalised by the network's data preprocessor.
            flip: Average the logits with those of the mirrored images. The embeddings and the OOD
                flag stay those of the original images, on which the threshold was set.
        """
        if self.ends_in_linear_classifier:
            output = self.classify_embeddings(self.extract_embeddings(images))
        else:
            logits = self.network(images)
            output = InferenceOutput(None, logits, self.compute_probabilities(logits), None)
        if not flip:
            return output
        logits = (output.logits + self(images.flip(-1)).logits) / 2
        return output._replace(logits=logits, probabilities=self.compute_probabilities(logits))

    def extract_embeddings(self, images: Tensor) -> Tensor:
        """Return ``(B, D)`` embeddings, averaged over the passes of a refinement classifier."""
        return extract_pass_embeddings(self.network, images).mean(1)

    def classify_embeddings(self, embeddings: Tensor) -> InferenceOutput:
        """Run the part of the graph that follows ``(B, D)`` embeddings, such as cached ones."""
        logits = self.apply_classifier(embeddings)
        is_ood = self.ood_detector.is_ood(embeddings, logits) if self.ood_detector else None
        return InferenceOutput(embeddings, logits, self.compute_probabilities(logits), is_ood)

    def apply_classifier(self, embeddings: Tensor) -> Tensor:
        """Return the ``(B, C)`` logits of ``(B, D)`` embeddings, with no OOD search."""
        classifier: Any = self.network.head.fc if self.classifier is None else self.classifier
        return classifier(embeddings.to(classifier.weight.dtype))

    def calibrate_logits(self, logits: Tensor) -> Tensor:
        """Divide logits by the temperature."""
        return logits / self.temperature

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return calibrated ``(..., C)`` probabilities, in the dtype of ``logits``."""
        if self.is_multi_label:
            return logits.sigmoid()
        return self.calibrate_logits(logits).softmax(-1)

    def bind_to_network(self) -> None:
        """Make MMPretrain's ``network.predict``, and so its ``test_step``, run this graph.

        A network or head with a ``predict`` method of its own keeps it, and gets only the
        temperature, through the head's ``_get_predictions``.
        """
        network = self.network
        head = getattr(network, "head", None)
        if not isinstance(head, ClsHead):
            return
        vars(head)["_get_predictions"] = self._get_calibrated_predictions
        is_standard = _inherits_method(network, "predict", _STANDARD_CLASSIFIERS)
        if is_standard and _inherits_method(head, "predict", (ClsHead,)):
            vars(network)["predict"] = self._predict_data_samples

    def _predict_data_samples(
        self, inputs: Tensor, data_samples: list[DataSample] | None = None
    ) -> list[DataSample]:
        return self._get_calibrated_predictions(self(inputs).logits, data_samples)

    def _get_calibrated_predictions(
        self, logits: Tensor, data_samples: list[DataSample] | None
    ) -> list[DataSample]:
        head = self.network.head
        return type(head)._get_predictions(head, self.calibrate_logits(logits), data_samples)


def _inherits_method(module: object, name: str, classes: tuple[type, ...]) -> bool:
    method = getattr(type(module), name, None)
    return any(method is getattr(cls, name) for cls in classes)
