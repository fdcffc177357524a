"""Device selection, and the precision settings that are fast on each device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine.device import get_device

from .errors import UserError, require_choice

PRECISIONS = ("auto", "mixed", "full")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return a device after checking that it can run a kernel.

    Args:
        name: The device. The default is a GPU if one is available, and otherwise the CPU.

    Raises:
        UserError: The device is unknown or unusable.
    """
    try:
        device = torch.device(name or get_device())
        torch.ones(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        if "no kernel image" in str(error):
            raise UserError(
                f"torch {torch.__version__} has no kernels for this GPU: install a build of torch "
                "that supports the card (see pytorch.org), or add --device cpu"
            ) from error
        fallback = get_device() if name and str(name) != get_device() else "cpu"
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"cannot use device {str(name or get_device())!r} ({cause}): try --device {fallback}"
        ) from error
    return device


def set_current_device(device: torch.device) -> None:
    """Make ``device`` the current GPU, which timing, pinned memory and compiled kernels use."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


@contextmanager
def report_out_of_memory(remedy: str) -> Iterator[None]:
    """Convert an out-of-memory error on any device into a ``UserError`` that ends in ``remedy``."""
    try:
        yield
    except RuntimeError as error:
        # Only CUDA's allocator has an exception class of its own.
        if not any(text in str(error) for text in ("out of memory", "can't allocate memory")):
            raise
        raise UserError(f"the device ran out of memory {remedy}") from error


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit dtype that is faster than float32 on ``device``, or None if none is."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    # Emulated bfloat16 is slower than float32.
    return torch.bfloat16 if device.type == "cpu" and has_cpu_bfloat16() else None


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has native bfloat16 instructions that torch can use."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def get_frozen_dtype(device: torch.device, precision: str = "auto") -> torch.dtype | None:
    """Return the dtype of a frozen backbone, or None for float32.

    Args:
        device: The device that runs the backbone.
        precision: One of ``PRECISIONS``. ``'full'`` always selects float32.
    """
    require_choice("precision", precision, PRECISIONS)
    return None if precision == "full" else get_half_dtype(device)


def read_synchronized_clock() -> float:
    """Wait for queued GPU work, and return ``time.perf_counter()``.

    This replaces torch's benchmark timer, whose import warns on a machine without CUDA.
    """
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def format_dtype(dtype: torch.dtype | None) -> str:
    """Return a dtype's name without the ``torch.`` prefix. None means float32."""
    return str(dtype or torch.float32).removeprefix("torch.")


@contextmanager
def enable_tf32_matmul() -> Iterator[None]:
    """Allow TF32 in matrix multiplications, as torch does in convolutions.

    A precision that the caller has already set is left unchanged.
    """
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading allow_tf32 raises once fp32_precision has been set.
    fp32_precision = getattr(matmul, "fp32_precision", None)
    if fp32_precision not in (None, "none") or matmul.allow_tf32:
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        if fp32_precision:
            matmul.fp32_precision = fp32_precision
