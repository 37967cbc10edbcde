"""The permissions of a saved fit, and the errors of `load` that are not the file's fault."""

import errno
import os
from pathlib import Path

import h5py
import pytest

import plumbfit as pf
from plumbfit import saving
from plumbfit.models import blocks, noise, noises, priors


@pytest.fixture
def path(curve, tmp_path):
    pf.Model("t ~ x", curve).fit("exact", draws=16).save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


@pytest.mark.skipif(os.name != "posix", reason="it reads POSIX permissions")
def test_saved_fit_is_private_from_its_first_byte(path, monkeypatch):
    assert path.stat().st_mode & 0o777 == 0o600
    modes, write_bytes = [], Path.write_bytes

    def record_mode(file, content):
        modes.append(file.stat().st_mode & 0o777)
        return write_bytes(file, content)

    monkeypatch.setattr(Path, "write_bytes", record_mode)
    path.chmod(0o666)
    pf.load(path).save(path)
    assert modes == [0o600] and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "Input/output error")])
@pytest.mark.parametrize("function", [(h5py, "File"), (saving, "restored")])
def test_load_propagates_system_errors(path, monkeypatch, function, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(*function, raise_error)
    with pytest.raises(type(error)) as caught:
        pf.load(path)
    assert caught.value is error


class CustomPrior(blocks.Ridge):
    kind = "custom"


class CustomNoise(noise.Noise):
    kind = "custom"

    @classmethod
    def build(cls, typical, declare, design):
        return cls(declare.sd("sigma", typical), ())

    def sd(self, theta, rows):
        return theta[..., self.sigma, None] * rows.weight**-0.5


@pytest.mark.parametrize(
    ("registry", "extension", "formula", "options"),
    [
        (blocks.PENALTIES, CustomPrior, "t ~ custom(x + z)", {}),
        (noises.NOISES, CustomNoise, "t ~ x", {"noise": "custom()"}),
        (
            priors.FAMILIES,
            priors.FAMILIES["HalfNormal"],
            "t ~ x",
            {"priors": {"sigma": "custom(1)"}},
        ),
    ],
)
def test_load_names_an_unregistered_extension(
    curve, tmp_path, registry, extension, formula, options
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry, "custom", extension)
        fit = pf.Model(formula, curve, **options).fit("exact", draws=16)
        fit.save(tmp_path / "fit.nc", rows=True)
        assert pf.load(tmp_path / "fit.nc").hyper == fit.hyper
    with pytest.raises(ValueError, match=r"^cannot load .*'custom'.*register it before loading"):
        pf.load(tmp_path / "fit.nc")
