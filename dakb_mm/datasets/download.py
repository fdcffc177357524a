"""Downloads the benchmarks that are still online."""

import errno
import shutil
from dataclasses import dataclass
from pathlib import Path

# The standard tarfile has no extraction filter before Python 3.11.4.
from backports import tarfile
from tqdm import tqdm

from ..utils.errors import UserError

# The larger archive, Aircraft, is under 3 GB.
MAX_BYTES = 20 * 10**9
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES)


@dataclass(frozen=True)
class DownloadSource:
    """Where a benchmark is published.

    Attributes:
        name: The argument of ``dakb data download``.
        url: The address of a tar archive.
        md5: The archive's checksum, if it is known.
        directory_name: The archive's top-level directory.
        terms: The citation and the terms of use.
    """

    name: str
    url: str
    md5: str | None
    directory_name: str
    terms: str

    def format_missing_message(self, root: Path) -> str:
        """Return the error message for a ``root`` that does not hold this benchmark."""
        return (
            f"no {self.directory_name} at {root}: point --data-root at your copy, or run "
            f"`dakb data download {self.name}` ({self.terms})"
        )


SOURCES = {
    "cub": DownloadSource(
        "cub",
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
        "CUB_200_2011",
        "Wah et al. 2011; for non-commercial research and education only",
    ),
    "aircraft": DownloadSource(
        "aircraft",
        "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
        None,
        "fgvc-aircraft-2013b",
        "Maji et al. 2013; for research use only",
    ),
}


def download_dataset(source: DownloadSource, parent: Path) -> Path:
    """Download and unpack a benchmark. Its directory is created atomically.

    Args:
        source: The benchmark.
        parent: The directory to unpack into.

    Returns:
        ``parent / source.directory_name``.
    """
    target = parent / source.directory_name
    if target.is_dir() and any(target.iterdir()):
        raise UserError(f"{target} already exists: use it, or move it away to download again")
    staging = parent / f".{source.directory_name}.partial"
    shutil.rmtree(staging, ignore_errors=True)  # Left by a killed download.
    staging.mkdir(parents=True)
    archive = parent / f".{source.directory_name}.archive"
    try:
        _fetch_archive(source, archive)
        _unpack_archive(archive, staging)
        (staging / source.directory_name).replace(target)
    except (OSError, ValueError, EOFError, tarfile.TarError) as error:
        cause = str(error).partition("\n")[0]
        # Keep the archive after a disk error, but never reuse a corrupt one.
        if not (isinstance(error, OSError) and error.errno in _DISK_ERRNOS):
            archive.unlink(missing_ok=True)
        raise UserError(
            f"could not get {source.url} ({cause}): try again, or unpack a copy into {parent}"
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    archive.unlink()
    return target


class _BoundedProgress(tqdm):
    def update(self, n: float | None = 1) -> bool | None:
        if max(self.total or 0, self.n) > MAX_BYTES:
            raise OSError(f"the file is over {MAX_BYTES // 10**9} GB")
        return super().update(n or 0)


def _fetch_archive(source: DownloadSource, archive: Path) -> None:
    import pooch  # It is slow to import, and only this function needs it.

    pooch.get_logger().setLevel("WARNING")
    with _BoundedProgress(desc="Downloading", total=1, unit="B", unit_scale=True) as progress:
        kwargs = {"chunk_size": 1 << 20, "timeout": 60, "headers": {"User-Agent": "dakb_mm"}}
        downloader = pooch.HTTPDownloader(progress, **kwargs)
        checksum = source.md5 and f"md5:{source.md5}"
        pooch.retrieve(source.url, checksum, archive.name, archive.parent, downloader=downloader)


def _unpack_archive(archive: Path, directory: Path) -> None:
    unpacked_bytes = 0
    with tarfile.open(archive) as tar:
        for member in tqdm(tar, desc="Unpacking", unit=" files"):
            unpacked_bytes += member.size
            if unpacked_bytes > MAX_BYTES:
                raise OSError(f"it unpacks to over {MAX_BYTES // 10**9} GB")
            # The data filter rejects device files, and paths and links outside the directory.
            tar.extract(member, directory, filter="data")
