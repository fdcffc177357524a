"""The ``OwnImages`` dataset, its annotation-table parsers, and the annotation store.

This is an application layer above the rest of ``datasets``. Importing it registers ``OwnImages``.
"""

from .own_images import OwnImages

__all__ = ["OwnImages"]
