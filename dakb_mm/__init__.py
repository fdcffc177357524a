"""Fine-grained image classification. Importing this registers every module with MMPretrain."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

# mmcv and mmcv-lite install the same files, so requiring one of them would damage the other.
if not importlib.util.find_spec("mmcv"):
    raise ModuleNotFoundError(
        f"dakb_mm needs mmcv or mmcv-lite: run `{sys.executable} -m pip install 'mmcv-lite<2.3'`",
        name="mmcv",
    )

from .utils import upstream

upstream.suppress_import_warnings()
upstream.register_safe_globals()
upstream.disable_broken_multimodal_models()

from . import datasets, engine, evaluation, models, ops
from .apis import Predictor, ecosystem
from .datasets import custom  # noqa: F401  Registers OwnImages.
from .version import __version__

if TYPE_CHECKING:
    from .apis.estimator import PhotoClassifier

ecosystem.register_with_mmpretrain()
ecosystem.register_with_timm()

__all__ = [
    "PhotoClassifier",
    "Predictor",
    "__version__",
    "datasets",
    "engine",
    "evaluation",
    "models",
    "ops",
]


def __getattr__(name: str) -> Any:
    if name != "PhotoClassifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .apis.estimator import PhotoClassifier  # scikit-learn takes a second to import.

    return PhotoClassifier
