"""Interprets the names of directories, files and columns: as splits, as classes, or as neither."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ..utils.errors import UserError

# The pseudo-split of images that have no label.
UNLABELLED = "unlabelled"

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# These denote a split only beside another split.
_AMBIGUOUS_ALIASES = {
    **dict.fromkeys(("dev", "eval", "evaluation", "validate", "validating"), "val"),
    **dict.fromkeys(("holdout", "heldout", "tests"), "test"),
}
_ALL_ALIASES = {
    **SPLIT_ALIASES,
    **_AMBIGUOUS_ALIASES,
    "trainval": "train",
    **dict.fromkeys(("pred", "predict", "prediction", "predictions", "inference"), UNLABELLED),
}

# Fragments of regular expressions, for the output of `canonicalize_name`.
_SPLIT = "|".join(sorted(_ALL_ALIASES, key=len, reverse=True))
_MEDIA = "images?|imgs?|photos?|pics?|pictures?|jpe?gs?|pngs?|files?|data(?:set)?|samples?"
_SUFFIX = rf"(?:{_MEDIA}|(?:sub)?set|split|folder|dir|list|labels?|public|private|final|flag|v?\d)"
_PREFIX = rf"(?:{_SUFFIX}|is|in|for|to|used?|all|new|my)"
_BATCH = "batch|part|fold|set|day|week|session|trip|visit|cam(?:era)?|video|clip|run|roll|img"
# Longer text is not such a name, and would be slow to match.
_MAX_NAME_LENGTH = 48


def split_words(name: str) -> list[str]:
    """Split a name into lower-case words: ``'segTrain_2017'`` gives seg, train and 2017."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def canonicalize_name(name: str) -> str:
    """Remove case, whitespace and punctuation from a name."""
    return re.sub(r"[\W_]", "", name).casefold()


def _match_name(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, text) if len(text) <= _MAX_NAME_LENGTH else None


@functools.lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Return the split of a name that means nothing else: 'Training Set', but not 'test tube'."""
    text = canonicalize_name(name)
    text = text.replace("trainvalidation", "trainval").replace("trainvalid", "trainval")
    match = _match_name(f"{_PREFIX}*?({_SPLIT}){_SUFFIX}*", text)
    return _ALL_ALIASES[match[1]] if match else None


def is_ambiguous_split_name(name: str) -> bool:
    """Return whether a name, such as 'dev', denotes a split only beside another split."""
    return canonicalize_name(name) in _AMBIGUOUS_ALIASES


@functools.lru_cache(maxsize=4096)
def find_split_in_name(name: str) -> str | None:
    """Return the only split among the words of a name: 'seg_train', but also 'freight train'."""
    splits = set(filter(None, map(parse_split_name, split_words(name))))
    return parse_split_name(name) or (splits.pop() if len(splits) == 1 else None)


def match_sibling_splits(names: Iterable[str]) -> dict[str, str]:
    """Find the splits among sibling names.

    A name is a split if ``parse_split_name`` accepts it, or if it differs from a sibling only in
    the split's word, as 'cars_train' does from 'cars_test'.

    Returns:
        The split, or ``UNLABELLED``, of each name that has one.
    """
    splits = {}
    by_affixes: dict[tuple[str, str], dict[str, str]] = {}
    for name in names:
        split = parse_split_name(name)
        if split:
            splits[name] = split
        text = canonicalize_name(name)
        for alias in _ALL_ALIASES:
            if alias in text:
                prefix, _, suffix = text.partition(alias)
                by_affixes.setdefault((prefix, suffix), {})[name] = _ALL_ALIASES[alias]
    for siblings in by_affixes.values():
        distinct = set(siblings.values())
        if len(distinct) > 1 and distinct & {"train", "test"}:
            splits.update(siblings)
    unambiguous = {name: splits[name] for name in splits if not is_ambiguous_split_name(name)}
    return unambiguous if {"train", "test"}.isdisjoint(unambiguous.values()) else splits


def is_unlabelled_name(name: str) -> bool:
    """Return whether a directory name or a label, such as 'to review', means "no label"."""
    pending = r"(?:to(?:be)?|needs?|for)(?:label(?:l?ed|l?ing)?|sort(?:ed)?|review(?:ed)?|classify)"
    unlabelled = rf"(?:un|no|not)label(?:l?ed|s)?|unsorted|{pending}"
    pattern = f"(?:{_PREFIX}|{_SPLIT})*(?:{unlabelled})(?:{_SUFFIX}|{_SPLIT})*"
    return _match_name(pattern, canonicalize_name(name)) is not None


def is_annotation_name(name: str) -> bool:
    """Return whether a name, such as 'meta' or 'labels', suggests annotation files."""
    pattern = r"meta(?:data)?|.*(?:annotations?|labels?|splits?)|lists?|csvs?|tables?|imagesets"
    return _match_name(pattern, canonicalize_name(name)) is not None


def is_storage_name(name: str) -> bool:
    """Return whether a name describes storage and not a class: 'images', 'day 2' or '2024'."""
    date = r"(?:19|20)\d\d(?:[01]\d(?:[0-3]\d)?)?"
    pattern = rf"(?:{_MEDIA})+\d*|(?:{_MEDIA})?(?:{_BATCH})\d+|{date}|.+images(?:part)?\d*"
    return _match_name(pattern, canonicalize_name(name)) is not None


def normalize_class_name(name: str) -> str:
    """Collapse whitespace and compose accents (NFC), which macOS stores decomposed."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def get_class_name_key(name: str) -> str:
    """Return a key that is equal for two names too similar to be separate classes."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def require_distinct_classes(source: Path, classes: tuple[str, ...]) -> None:
    """Raise ``UserError``, naming ``source``, if two classes have one ``get_class_name_key``."""
    names_by_key: dict[str, str] = {}
    for name in classes:
        first = names_by_key.setdefault(get_class_name_key(name), name)
        if first != name:
            raise UserError(
                f"{source}: classes {first!r} and {name!r} differ only in case, width or a full "
                "stop: pick one"
            )
