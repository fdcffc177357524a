"""Zero-shot classification by the similarity of image and text embeddings."""

from torch import Tensor

from .pooling import normalize_l2
from .precision import disable_autocast


def compute_zero_shot_probabilities(descriptors: Tensor, name_vectors: Tensor) -> Tensor:
    """Compute class probabilities from the text embeddings of the class names alone.

    Args:
        descriptors: ``(..., D)`` embeddings, whose last ``W`` values are the image embedding that
            is aligned with the text tower.
        name_vectors: ``(C, W)`` text embeddings, already multiplied by the logit scale.

    Returns:
        ``(..., C)`` float32 probabilities.
    """
    with disable_autocast(descriptors):
        image_embeddings = normalize_l2(descriptors[..., -name_vectors.shape[1] :].float())
        return (image_embeddings @ name_vectors.float().mT).softmax(-1)
