"""The ``dakb`` command.

It lives outside ``dakb_mm`` and imports that only inside each command, so that ``--help`` does not
wait for torch.
"""

from .main import main

__all__ = ["main"]
