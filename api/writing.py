"""Write a file whole or not at all, and never over the data."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PathName = str | os.PathLike[str]

OWNER_READ_WRITE = 0o600


def writable(path: PathName, *data: PathName | None) -> Path:
    """The file that `path` names, through any link, or the reason why it cannot be written.

    It may not be one of the files `data`, nor lie inside one that is a folder.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    places = [place for place in (target, *target.parents) if os.path.exists(place)]
    sources = [os.path.expanduser(source) for source in data if source]
    if os.path.exists(target) and not os.path.isfile(target):
        fault = "it is a folder" if os.path.isdir(target) else "it is not a regular file"
    elif not os.path.isdir(target.parent):
        fault = f"there is no folder {target.parent}"
    elif not all(os.access(p, os.W_OK) for p in (target.parent, target) if os.path.exists(p)):
        fault = "it, or its folder, is read-only"
    elif any(p.samefile(source) for source in sources if os.path.exists(source) for p in places):
        fault = "that would overwrite the data"
    else:
        return target
    raise ValueError(f"cannot write {os.fspath(path)!r}: {fault}; choose another path")


@contextmanager
def atomic(path: PathName, *data: PathName, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds.

    A `private` file has mode 0600 from its creation. Any other keeps the mode of the file that it
    replaces.
    """
    target = writable(path, *data)
    try:
        with TemporaryDirectory(prefix=".plumbfit-", dir=target.parent) as folder:
            temporary = Path(folder, target.name)
            if private:
                temporary.touch(OWNER_READ_WRITE)
            yield temporary
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            if target.exists() and not private:
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
    except OSError as error:  # by the name that the user gave
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
