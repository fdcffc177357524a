"""Finds the image files that match a path, name, id or URL from an annotation table."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from ..file_tree import Directory, get_parent, is_image_name
from ..names import find_split_in_name

# A URL, or one of Label Studio's relative URLs. The group is the percent-encoded path.
_URL_PATTERN = re.compile(r"(?:.*/data/local-files/?\?d=|\w+://[^/]*|(?=/data/upload/))([^?#]*)")
# Label Studio adds this to the name of an uploaded file.
_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")
_MAX_PREFIX_DEPTH = 16


class ImageFinder:
    """Looks up images by the last components of their paths.

    Args:
        root: The directory to search.
        scan_root: Lists ``root``. It is called at most once, and only when a lookup needs it.

    Attributes:
        get_tree: Returns the cached result of ``scan_root``.
    """

    def __init__(self, root: Path, scan_root: Callable[[], Directory]) -> None:
        self.root = root
        self.get_tree = functools.cache(scan_root)
        self._indices_by_depth: dict[int, dict[str, list[str]]] = {}
        self._get_cached_split = functools.cache(self._find_directory_split)

    @property
    def has_searched(self) -> bool:
        return bool(self._indices_by_depth)

    def find_matches(self, parts: list[str]) -> list[str]:
        """Return the images whose paths end with the components ``parts``."""
        if not parts:
            return []
        depth = len(parts)
        if depth not in self._indices_by_depth:
            index = defaultdict(list)
            for path in self.get_tree().iter_images():
                index[_make_lookup_key(path.rsplit(os.sep, depth)[-depth:])].append(path)
            self._indices_by_depth[depth] = index
        matches = self._indices_by_depth[depth].get(_make_lookup_key(parts), [])
        if is_image_name(parts[-1]):
            suffix = parts[-1].rpartition(".")[2].lower()
            return [path for path in matches if path.lower().endswith(suffix)]
        return matches

    def split_reference(self, reference: str) -> list[str]:
        """Split a POSIX path, a Windows path or a URL into path components."""
        url = _URL_PATTERN.match(reference)
        path = unquote(url[1]) if url else reference
        parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
        if "/data/upload/" in reference and not self.find_matches(parts[-1:]):
            return [_UPLOAD_PREFIX_PATTERN.sub("", part) for part in parts]
        return parts

    def has_image(self, reference: str) -> bool:
        """Return whether any image matches the last component of ``reference``."""
        return bool(self.find_matches(self.split_reference(reference)[-1:]))

    def get_split(self, path: str) -> str | None:
        """Return the split of the outermost directory above ``path`` that names one."""
        return self._get_cached_split(get_parent(path))

    def _find_directory_split(self, directory: str) -> str | None:
        names = Path(os.path.relpath(directory or ".", self.root)).parts
        return next(filter(None, map(find_split_in_name, names)), None)

    def count_prefix_parts(self, references: list[str]) -> int:
        """Return how many leading components to drop from paths written on another machine."""
        paths = list(map(self.split_reference, references))
        max_depth = min(max(map(len, paths), default=0), _MAX_PREFIX_DEPTH)
        for depth in range(max_depth):
            match_count = sum(bool(self.find_matches(parts[depth:])) for parts in paths)
            if match_count > (len(paths) / 2 if depth else 0):
                return depth
        return 0


def _make_lookup_key(parts: list[str]) -> str:
    """Join ``parts`` without suffix and case, or the leading zeros that a spreadsheet drops."""
    stem = parts[-1].rpartition(".")[0] if is_image_name(parts[-1]) else parts[-1]
    if stem.removesuffix(".0").isdecimal():
        stem = stem.removesuffix(".0").lstrip("0")
    return unicodedata.normalize("NFC", "/".join([*parts[:-1], stem])).casefold()
