"""Writes user-supplied text, such as paths and class names, safely to a terminal."""

from collections.abc import Iterable
from typing import TextIO


def escape_control_characters(text: str) -> str:
    """Replace each unprintable character by its escape sequence, so that no terminal obeys it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_lines(lines: Iterable[str], file: TextIO | None = None) -> None:
    """Print each line with its control characters escaped, by default to standard output."""
    for line in lines:
        print(escape_control_characters(line), file=file)
