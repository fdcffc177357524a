"""The benchmark datasets, the class-directory reader and the transforms.

The subpackage ``custom`` is a layer above this one, and nothing here imports it.
"""

from .aircraft import Aircraft100
from .cars import Cars196
from .cub import CUB200
from .synthetic import SyntheticBeetles

__all__ = ["CUB200", "Aircraft100", "Cars196", "SyntheticBeetles"]
