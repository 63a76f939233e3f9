"""A record of plain values and arrays, as a ZIP archive of one JSON document and NPY files."""

import contextlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxglm.api.saving.values import decode_object, encode_value

FORMAT_NAME, FORMAT_VERSION = "jaxglm.fit", 1
_DOCUMENT_NAME = "fit.json"
_ZIP_SIGNATURE = b"PK\x03\x04"

type Record = dict[str, Any]


def write_archive(path: str | os.PathLike[str], record: Record) -> None:
    """Raises ValueError before `path` is touched if the format cannot hold some value."""
    arrays: dict[str, np.ndarray] = {}

    def add_array(keys: tuple[str, ...], array: np.ndarray) -> str:
        name = ".".join(key for key in keys if key.isascii() and key.isidentifier())[:200]
        name = f"{name}.{len(arrays)}.npy" if f"{name}.npy" in arrays else f"{name}.npy"
        arrays[name] = array
        return name

    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION}
    document = json.dumps(header | encode_value(record, (), add_array), allow_nan=False)
    with _replace_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT_NAME), document)
        for name, array in arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@contextlib.contextmanager
def _replace_atomically(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once it is complete and on the disk."""
    target = os.path.realpath(path)
    directory = os.path.dirname(target)
    if not os.path.isdir(directory):
        raise FileNotFoundError(f"cannot save to {path}: the directory {directory} does not exist")
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError(f"cannot save to {path}: it exists and is not a regular file")
    temporary = os.path.join(directory, f".jaxglm-{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def read_archive(path: str | os.PathLike[str]) -> Record:
    with open(os.fspath(path), "rb") as file:
        if not _ZIP_SIGNATURE.startswith(file.read(len(_ZIP_SIGNATURE))):
            raise ValueError(f"{path} was not written by Fit.save: it is not a ZIP archive")
        with report_damage(path):
            archive = zipfile.ZipFile(file)
            has_document = _DOCUMENT_NAME in archive.namelist()
            document = json.loads(archive.read(_DOCUMENT_NAME)) if has_document else None
        _check_header(path, document)

        def read_array(name: str) -> np.ndarray:
            with archive.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                # The checksum is verified at the end of a member only.
                if member.read(1):
                    raise ValueError(f"{name} is longer than its header says")
            return array.astype(array.dtype.newbyteorder("="), copy=False)

        def decode(value: Any) -> Any:
            if type(value) is list:
                return [decode(x) if type(x) in (list, dict) else x for x in value]
            if type(value) is dict:
                return decode_object({key: decode(x) for key, x in value.items()}, read_array)
            return value

        with report_damage(path):
            return decode(document)


def _check_header(path: str | os.PathLike[str], document: Any) -> None:
    is_known = isinstance(document, dict) and document.get("format") == FORMAT_NAME
    if not (is_known and type(version := document.get("version")) is int and version >= 1):
        raise ValueError(f"{path} was not written by Fit.save: it has no valid {_DOCUMENT_NAME}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer jaxglm. This one reads versions "
            f"up to {FORMAT_VERSION}; upgrade jaxglm"
        )


class UnresolvedError(ValueError):
    """An intact file needs a function that the caller has not supplied, or one not allowed."""


@contextlib.contextmanager
def report_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert the errors that invalid contents cause into one ValueError."""
    try:
        yield
    except UnresolvedError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error!r}); copy it again, or save the fit again"
        ) from error
