"""Parameter schedulers."""

from .warm_up_cosine import WarmUpCosineLR

__all__ = ["WarmUpCosineLR"]
