"""Compiled code and probe results on disk. Any failure here costs only a recomputation."""

import functools
import hashlib
import io
import os
import pickle
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxglm.runtime.cache_keys import compute_key, is_source_unchanged
from jaxglm.runtime.devices import select_device

# The directory may hold a user's other files, so only files with this suffix are ever deleted.
_SUFFIX = ".jaxglm-cache"
_MAX_BYTES = 2**30


def get_directory() -> Path | None:
    """None if the cache is turned off."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxglm")
    directory = os.path.expanduser(os.environ.get("JAXGLM_CACHE_DIR", default))
    # `expanduser` leaves the tilde for a user who has no home directory.
    return Path(directory) if directory and not directory.startswith("~") else None


def clear_cache() -> None:
    """Delete the compiled code on disk.

    The directory is `JAXGLM_CACHE_DIR`, or else `jaxglm` in `XDG_CACHE_HOME` or `~/.cache`.
    Other files in it are kept, and so is the code that a running process has loaded.

    Returns:
        None.

    Raises:
        OSError: if an entry cannot be deleted.
    """
    if directory := get_directory():
        for path in directory.glob(f"*{_SUFFIX}"):
            path.unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Whether the user owns a file and nobody else can write it. An entry is executable code."""
    if not hasattr(os, "geteuid"):
        # Windows has no such mode bits; the default directory is in the user's own profile.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read_entry(key: str) -> bytes | None:
    """The payload, or None if it is absent, damaged or not private."""
    if not (directory := get_directory()):
        return None
    path = directory / f"{key}{_SUFFIX}"
    try:
        if not _is_private(directory.stat()):
            return None
        with path.open("rb") as file:
            # The open file is checked too, since its path could have been redirected meanwhile.
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, payload = file.read(32), file.read()
    except OSError:
        return None
    with suppress(OSError):
        # Eviction goes by the time of the last use.
        os.utime(path)
    return payload if checksum == _compute_checksum(key, payload) else None


def write_entry(key: str, payload: bytes) -> None:
    if not (directory := get_directory()):
        return
    with suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if not (_is_private(directory.stat()) and is_source_unchanged()):
            return
        descriptor, temporary = tempfile.mkstemp(_SUFFIX, dir=directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_compute_checksum(key, payload) + payload)
            os.replace(temporary, directory / f"{key}{_SUFFIX}")
        finally:
            Path(temporary).unlink(missing_ok=True)
        _evict_oldest(directory)


def _evict_oldest(directory: Path) -> None:
    entries = []
    for path in directory.glob(f"*{_SUFFIX}"):
        # Another process may delete an entry at any time.
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > _MAX_BYTES:
            path.unlink(missing_ok=True)


def cache_on_disk[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """A decorator for a pure function, whose result may refer to its first argument."""

    @functools.wraps(function)
    def call(*args: Any) -> Result:
        name = function.__module__, function.__qualname__
        key = compute_key(select_device(), name, args) if get_directory() else None
        if key and (payload := read_entry(key)):
            unpickler: Any = pickle.Unpickler(io.BytesIO(payload))
            unpickler.persistent_load = args.__getitem__
            return unpickler.load()
        result = function(*args)
        if key:
            pickler: Any = pickle.Pickler(buffer := io.BytesIO())
            pickler.persistent_id = lambda value: 0 if value is args[0] else None
            pickler.dump(result)
            write_entry(key, buffer.getvalue())
        return result

    return call
