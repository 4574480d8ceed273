"""Finds a data set in a folder or an archive. Nothing is unpacked to disk."""

import gzip
import io
import itertools
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from co_jax.data.dataset import Dataset, check_size
from co_jax.data.folders import is_image_folder, read_image_folder
from co_jax.data.formats import EDITIONS, Files
from co_jax.data.npz import read_npz
from co_jax.data.prepared import INFO, read_prepared
from co_jax.data.tiny_imagenet import CLASS_LIST, LABEL_LIST, image_key
from co_jax.errors import UserError

Member = tuple[str, IO[bytes], int]  # a file's name, its content and its declared size

ACCEPTED = (
    "a folder of images as train/CLASS/ and val/CLASS/, an .npz, or the published files of CIFAR, "
    "MNIST, SVHN or Tiny-ImageNet"
)
KNOWN_FILES = {name for edition in EDITIONS for name in edition.files + edition.optional_files}
DAMAGE = (EOFError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile, zlib.error)
GZIP_MAGIC = b"\x1f\x8b"
CHUNK = 2**20


def read_path(path: Path) -> Dataset:
    try:
        if (path / INFO).exists():
            return read_prepared(path)
        if path.is_dir():
            path = _locate(path)
        if path.suffix == ".npz":
            return read_npz(path)
        if not path.is_dir():
            members = zip_members(path) if path.suffix.lower() == ".zip" else tar_members(path)
        elif (path / "val" / LABEL_LIST).is_file() and any(path.glob("train/*/images")):
            members = tree_members(path)
        elif is_image_folder(path) and not _known_files(path, but=CLASS_LIST):
            return read_image_folder(path.resolve())
        else:
            members = folder_members(path)
        return decode(read_members(members))
    except DAMAGE as error:
        raise UserError(
            f"Cannot use {str(path)!r}. It is truncated or damaged ({error}). "
            "Download or save it again."
        ) from None
    except MemoryError:
        raise UserError(
            f"Cannot use {str(path)!r}. Unpacked, it does not fit in memory. "
            "Pass a smaller data set."
        ) from None
    except UserError as error:
        raise UserError(f"Cannot use {str(path)!r}. {error}") from None


def decode(files: Files) -> Dataset:
    begun = [edition for edition in EDITIONS if set(edition.files) & set(files)]
    whole = [edition for edition in begun if set(edition.files) <= set(files)]
    titles = sorted({edition.title for edition in whole})
    if len(titles) > 1:
        raise UserError(f"It holds {' and '.join(titles)}. Give each a folder of its own.")
    if whole:
        return whole[0].decode(files)
    if begun:
        missing = ", ".join(name for name in begun[0].files if name not in files)
        raise UserError(f"It looks like {begun[0].title} but lacks {missing}. Download it again.")
    raise UserError(f"It holds no data set. Pass {ACCEPTED}. A folder of images must be unpacked.")


def _plain_name(name: str) -> str:
    """Without folders or `.gz`. Some unpackers turn MNIST's `-idx` into `.idx`."""
    return image_key(name) or name.rpartition("/")[2].removesuffix(".gz").replace(".idx", "-idx")


def _is_wanted(name: str) -> bool:
    return bool(image_key(name)) or _plain_name(name) in KNOWN_FILES


def _known_files(folder: Path, but: str | None = None) -> list[Path]:
    paths = (path for path in sorted(folder.iterdir()) if path.name != but)
    return [path for path in paths if _plain_name(path.name) in KNOWN_FILES and path.is_file()]


def _locate(folder: Path) -> Path:
    """The folder itself, or the one data set that it holds under a published name."""
    if _known_files(folder) or is_image_folder(folder):
        return folder
    found: dict[str, Path] = {}
    for edition in EDITIONS:
        for path in (folder / place for place in edition.places):
            if path.is_file() or (path.is_dir() and _known_files(path)):
                found.setdefault(edition.title, path)
    if len(found) > 1:
        choices = ", ".join(repr(str(path)) for path in found.values())
        raise UserError(f"It holds several data sets. Choose from: {choices}.")
    return next(iter(found.values()), folder)


def folder_members(folder: Path) -> Iterator[Member]:
    # An unpacked file sorts before its gzipped twin, and is the one read.
    paths = {_plain_name(path.name): path for path in reversed(_known_files(folder))}
    for path in paths.values():
        with path.open("rb") as file:
            yield path.name, file, path.stat().st_size


def tree_members(folder: Path) -> Iterator[Member]:
    for path in itertools.chain(
        folder.glob(CLASS_LIST), folder.glob("train/*/images/*"), folder.glob("val/**/*")
    ):
        if _is_wanted(name := path.relative_to(folder).as_posix()):
            with path.open("rb") as file:
                yield name, file, path.stat().st_size


def zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        wanted = [each for each in archive.infolist() if _is_wanted(each.filename)]
        check_size(sum(each.file_size for each in wanted))
        for member in wanted:
            try:
                file = archive.open(member)
            except (RuntimeError, NotImplementedError) as error:  # a password, or a rare method
                raise UserError(f"It cannot be opened ({error}). Unpack it first.") from None
            with file:
                yield member.filename, file, member.file_size


def tar_members(path: Path) -> Iterator[Member]:
    """One pass over the archive, since seeking back in gzip starts again from the top."""
    with path.open("rb") as raw:
        start = raw.peek(512)
        stream = gzip.GzipFile(fileobj=raw) if start[:2] == GZIP_MAGIC else raw
        if stream.peek(512)[257:262] != b"ustar" and _plain_name(path.name) in KNOWN_FILES:
            raise UserError("It is one file of a data set. Pass its folder.")
        if stream is raw and start[257:262] != b"ustar":
            raise UserError(f"It is not {ACCEPTED}.")
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                check_size(member.offset_data + member.size)
                if member.isfile() and _is_wanted(member.name):
                    file = archive.extractfile(member)
                    assert file is not None
                    yield member.name, file, member.size
        while stream.read(CHUNK):  # gzip verifies its checksum only at the very end
            check_size(stream.tell())


def read_members(members: Iterable[Member]) -> Files:
    files: dict[str, bytes] = {}
    total = 0
    for name, file, size in members:
        if (key := _plain_name(name)) in files:
            raise UserError(f"It holds {key} twice. Unpack it and pass one folder.")
        check_size(total + size)
        content = file.read()
        # Browsers unpack a download and keep its name.
        if name.endswith(".gz") and content[:2] == GZIP_MAGIC:
            content = _gunzip(content, total)
        files[key] = content
        total += len(content)
    return files


def _gunzip(content: bytes, already_read: int) -> bytes:
    """Gzip declares no size that can be trusted, so a first pass counts and keeps nothing."""
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
        while file.read(CHUNK):
            check_size(already_read + file.tell())
    return gzip.decompress(content)
