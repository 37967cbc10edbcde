"""Keep compiled samplers on disk, so that a later process neither traces nor compiles them.

JAX's own cache can only be switched on for a whole process, and saves no tracing. So this one holds
JAX's serialised executables, under a digest of all that decides them. None holds a user's rows.
"""

from __future__ import annotations

import gzip
import hashlib
import os
import pickle
import platform
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import jax
import numpy as np
import numpyro
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from plumbfit import models
from plumbfit.inference.sampler.runtime import get_device
from plumbfit.version import __version__

VARIABLE = "PLUMBFIT_CACHE_DIR"  # another folder or, if empty, none
MOST_BYTES = 200_000_000
SUFFIX = ".sampler"
OWNER_ONLY = 0o700  # permissions
OTHERS = 0o077


def compute_source_digest(*directories: Path) -> str:
    """Return the SHA-256 of the Python files in these directories and their subdirectories."""
    paths = (path for directory in directories for path in sorted(directory.rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


# The source that is traced, as it stood when it was imported.
_SOURCE = compute_source_digest(Path(models.__file__).parent, Path(__file__).parent)


def kept(description: str, compile_it: Callable[[], Any]) -> Any:
    """The executable with this description: from the folder, or else compiled and put there."""
    # What JAX has loaded from a cache of the user's loses its code if it is serialised again.
    folder = None if jax.config.jax_compilation_cache_dir else _private_folder()
    if folder is None:
        return compile_it()
    name = hashlib.sha256(repr([description, *_circumstances()]).encode()).hexdigest()
    entry = folder / (name + SUFFIX)
    with suppress(Exception):  # an entry that is missing or damaged, in any way, is made again
        return _read(entry)
    executable = compile_it()
    try:
        _write(entry, executable)
    except Exception as error:  # the fit does not need it
        warnings.warn(f"could not write to the compilation cache {folder}: {error}", stacklevel=2)
    return executable


def _circumstances() -> list[Any]:
    """All that an executable depends on, beyond its model's structure."""
    device = get_device()
    return [
        [__version__, _SOURCE],
        [jax.__version__, jax.lib.__version__, numpyro.__version__, np.__version__],
        [platform.python_version(), platform.node(), platform.machine()],
        np.show_config(mode="dicts")["SIMD Extensions"],
        [device.platform, device.device_kind, device.client.platform_version],
        sorted(jax.config.values.items()),
        os.environ.get("XLA_FLAGS"),
    ]


def _private_folder() -> Path | None:
    """The folder, unless others can use it: what is found there is run."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    can_check_owner = hasattr(os, "getuid")  # on Windows, lstat reports no owner or ACL
    chosen = os.environ.get(VARIABLE, os.path.join(home, "plumbfit") if can_check_owner else "")
    if not chosen:
        return None
    folder = Path(chosen)
    try:
        if not can_check_owner:
            raise OSError("its owner cannot be checked on this platform")
        if not folder.is_absolute():
            raise OSError("it is not an absolute path")
        folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        found = folder.lstat()
        if found.st_uid != os.getuid() or found.st_mode & OTHERS:
            raise OSError("it is not private to you")
    except OSError as error:
        cause = error.strerror or error
        warnings.warn(f"not using the compilation cache {folder}: {cause}", stacklevel=2)
        return None
    return folder


def _read(entry: Path) -> Any:
    """gzip's checksum refuses a damaged entry before any of it is run."""
    parts = pickle.loads(gzip.decompress(entry.read_bytes()))
    # JAX connects LAPACK when it first lowers a call to it. Without that, loaded calls crash.
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2))
    executable = deserialize_and_load(*parts, execution_devices=[get_device()])
    entry.touch()
    return executable


def _write(entry: Path, executable: Any) -> None:
    """Add an entry, whole or not at all, and keep those last used that fit."""
    content = gzip.compress(pickle.dumps(serialize(executable)), compresslevel=1)
    with NamedTemporaryFile(suffix=SUFFIX, dir=entry.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, entry)

    room = MOST_BYTES
    with suppress(FileNotFoundError):  # another process is trimming too
        for other in sorted(entry.parent.glob("*" + SUFFIX), key=os.path.getmtime, reverse=True):
            room -= other.stat().st_size
            if room < 0:
                other.unlink()
