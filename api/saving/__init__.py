"""Saved fits: one netCDF file, laid out as docs/saved-fits.md describes.

ArviZ reads the file's draws. `read` uses only the group "plumbfit": a JSON `record`, and the bytes
of the `arrays` that it points to. `SCHEMA` lists the record's sections and their keys.
"""

from __future__ import annotations

import errno
import os
import stat
import zlib
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from plumbfit.analysis.result import Remarks, Result
from plumbfit.inference.oracle.dense import Dense
from plumbfit.models.blocks import block_class
from plumbfit.models.noises import noise_class
from plumbfit.models.priors import FAMILIES
from plumbfit.models.process import PROCESSES
from plumbfit.saving import codec, format1, format2
from plumbfit.saving.restoring import restored
from plumbfit.saving.schema import FORMAT, SCHEMA
from plumbfit.saving.storing import stored
from plumbfit.version import __version__
from plumbfit.writing import PathName, atomic

__all__ = ["FORMAT", "SCHEMA", "read", "write"]

EFFECT_CELLS = 4 * 10**6  # draws of more group effects than this are not written for ArviZ


def write(result: Result, remarks: Remarks, path: PathName, rows: bool) -> None:
    """Write a fit, with its rows or without. The file appears whole or not at all.

    Only its owner can read it, because per-group results reveal the responses of small groups.
    """
    import xarray as xr

    from plumbfit.analysis.idata import build

    problem = result.problem
    if rows and problem.source is None:
        raise ValueError("this fit no longer has its rows; save it without rows=True")
    if not rows and isinstance(result.posterior.route, Dense):
        raise ValueError("a fit with this noise needs its rows; save it with rows=True")
    if not rows:
        result = replace(result, problem=replace(problem, source=None))
    with atomic(path, *problem.paths, private=True) as temporary:
        record, arrays = codec.dumps(stored(result, remarks))
        effects = prod(result.posterior.shape) * sum(map(prod, problem.stats.shape))
        tree = build(result, predictive=False, effects=effects <= EFFECT_CELLS)
        tree = tree.drop_nodes("prior", errors="ignore")
        tree.attrs = {"plumbfit_format": FORMAT, "plumbfit_version": __version__}
        tree["plumbfit"] = xr.Dataset(
            {"arrays": ("byte", arrays)},
            attrs={"record": record, "crc32": _checksum(record, arrays)},
        )
        # Built in memory, since HDF5 crashes the process when a write to disk fails.
        temporary.write_bytes(tree.to_netcdf(engine="h5netcdf"))


def read(path: PathName) -> Result:
    """Return the fit in a file of any format up to `FORMAT`."""
    name = repr(os.fspath(path))
    record, version = _read_record(os.path.expanduser(path), name)
    try:
        _raise_if_unregistered(record["priors"])
        return restored(record, version)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot load {name}: {error}") from error


def _read_record(path: str, name: str) -> tuple[dict[str, Any], int]:
    """Return the file's migrated record and its format. `name` is the path as errors quote it."""
    import h5py

    version = 0
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileNotFoundError
        with open(path, "rb") as stream:  # by its name, HDF5 would lock it against other users
            if stream.read(4) == b"\x89HDF":
                with h5py.File(stream) as file:
                    version = int(np.asarray(file.attrs.get("plumbfit_format", 0)).item())
                    if 0 < version <= FORMAT:
                        return _record(file["plumbfit"], os.path.getsize(path), version), version
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"there is no file {name}; check the path") from None
    except PermissionError:
        raise ValueError(f"cannot read {name}: permission denied") from None
    except Exception as error:
        if _is_system_error(error):
            raise
        raise ValueError(f"{name} is truncated or damaged ({error}); save the fit again") from error
    if version > FORMAT:
        raise ValueError(
            f"{name} is in format {version}, newer than the {FORMAT} that plumbfit {__version__} "
            "reads; upgrade plumbfit"
        )
    raise ValueError(f"{name} is not a saved plumbfit fit; give a file that fit.save wrote")


def _is_system_error(error: Exception) -> bool:
    """Return whether the machine or the installation caused `error`, and not the file's content.

    HDF5 reports corruption as an OSError with no errno, and a corrupt offset gives EINVAL.
    """
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)
    return isinstance(error, MemoryError | ImportError)


def _raise_if_unregistered(priors: dict[str, Any]) -> None:
    """Raise a ValueError if the record uses an extension that this process has not registered."""
    try:
        noise_class(priors["noise"]["kind"])
        for block in priors["blocks"]:
            if block["kind"] not in PROCESSES:
                block_class(block["kind"])
        for hyper in priors["hyperparameters"]:
            if hyper["family"] not in (*FAMILIES, "fixed", "evidence"):
                raise ValueError(f"no hyper-prior family is named {hyper['family']!r}")
    except ValueError as error:
        raise ValueError(
            f"{error}; register it before loading, as when the fit was saved"
        ) from None


def _record(group: Any, file_size: int, version: int) -> dict[str, Any]:
    text, held = str(group.attrs["record"]), group["arrays"]
    if held.nbytes > file_size or held.dtype != np.uint8 or held.external or held.is_virtual:
        raise ValueError("its arrays are not in the file")
    arrays = held[:]
    if _checksum(text, arrays) != group.attrs["crc32"]:
        raise ValueError("its checksum is wrong")
    if version == 1:
        record = format1.migrated(codec.loads(text, arrays, format1.TYPES))
    else:
        record = codec.loads(text, arrays)
    return format2.migrate_record(record) if version <= 2 else record


def _checksum(record: str, arrays: np.ndarray) -> int:
    return zlib.crc32(arrays, zlib.crc32(record.encode()))
