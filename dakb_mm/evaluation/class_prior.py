"""Parses the class prior: how common each class is expected to be among new images."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoints import ModelMetadata
from ..utils.errors import UserError, find_closest_name

ClassPrior = str | Mapping[Any, float] | Sequence[str]


def resolve_class_prior(prior: ClassPrior, metadata: ModelMetadata) -> Tensor:
    """Convert a class prior to frequencies, or raise ``UserError`` if it is invalid.

    Args:
        prior: ``'equal'``, ``'training'``, a mapping from class name to frequency, or one or more
            strings of the form ``NAME=FRACTION``.
        metadata: Supplies the class names and their training image counts.

    Returns:
        ``(C,)`` frequencies, up to a common factor.
    """
    classes = metadata.class_names
    if isinstance(prior, str) and prior in ("equal", "training"):
        sizes = torch.tensor(metadata.class_sizes).float()
        return sizes if prior == "training" else torch.ones_like(sizes)
    try:
        entries = [prior] if isinstance(prior, str) else prior
        if isinstance(entries, Mapping):
            pairs: Any = entries.items()
        else:
            pairs = [entry.rsplit("=", 1) for entry in entries]
        frequencies = {str(name): float(frequency) for name, frequency in pairs}
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            "the class prior is 'equal', 'training', or NAME=FRACTION for each class, "
            f"not {prior!r}"
        ) from error
    unknown = sorted(frequencies.keys() - set(classes))
    if unknown:
        similar = find_closest_name(unknown[0], classes)
        advice = f"did you mean {similar!r}?" if similar else "remove it"
        raise UserError(f"the class prior names {unknown[0]!r}, which is not a class: {advice}")
    for name, size in zip(classes, metadata.class_sizes, strict=True):
        if size and not 0 < frequencies.get(name, 0) < torch.inf:
            raise UserError(f"the class prior needs a frequency above 0 for {name!r}")
    return torch.tensor([frequencies.get(name, 1.0) for name in classes])
