"""The exception for user errors, and argument validation."""

import difflib
from collections.abc import Collection, Iterable


class UserError(ValueError):
    """An error that the user can correct.

    The message says what to do, so the command line prints it without a traceback.
    """


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise ``UserError`` unless ``value``, the argument called ``name``, is in ``choices``."""
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require_at_least(name: str, value: int, minimum: int) -> None:
    """Raise ``UserError`` unless ``value``, the argument called ``name``, is an int >= minimum."""
    if not isinstance(value, int) or value < minimum:
        raise UserError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def find_closest_name(name: str, names: Iterable[str]) -> str | None:
    """Return the entry of ``names`` that is most similar to a misspelled ``name``, if any."""
    return next(iter(difflib.get_close_matches(name, list(names), n=1, cutoff=0.5)), None)
