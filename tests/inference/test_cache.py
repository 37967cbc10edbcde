"""Compiled samplers, kept from one process to the next."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import plumbfit as pf
from plumbfit.inference.sampler import cache, kernel
from plumbfit.models import blocks, forms

# Over 48 weights in the collapsed form, whose gradient calls LAPACK.
PROGRAM = """
import sys, jax, numpy as np, plumbfit as pf
if sys.argv[1] == "later":
    jax.stages.Lowered.compile = None
settings = dict(jax.config.values)
rng = np.random.default_rng(0)
data = {"y": rng.normal(size=300), "c": np.arange(300) % 50, "g": np.arange(300) % 7}
fit = pf.Model("y ~ C(c) + (1 | g)", data).fit(draws=100, chains=2, form="collapsed")
assert jax.config.values == settings
print(fit.hyper)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv(cache.VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "plumbfit"


class Doubling:
    """Counts its compilations."""

    count = 0

    def __call__(self):
        self.count += 1
        return jax.jit(lambda x: 2 * x).lower(np.float32(0)).compile()


def test_a_later_process_compiles_nothing_and_draws_the_same(folder):
    first, later = (
        subprocess.check_output([sys.executable, "-c", PROGRAM, turn])
        for turn in ("first", "later")
    )
    assert first == later and b"sigma" in first
    assert len(os.listdir(folder)) == 1 and folder.stat().st_mode & 0o777 == 0o700


def test_a_damaged_entry_costs_one_compilation(folder):
    compile_it = Doubling()
    cache.kept("doubling", compile_it)
    [entry] = folder.iterdir()
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    for _ in range(2):
        assert cache.kept("doubling", compile_it)(np.float32(3)) == 6
    assert compile_it.count == 2


def test_other_source_or_settings_have_other_entries(folder, monkeypatch):
    compile_it = Doubling()
    cache.kept("doubling", compile_it)
    with jax.default_matmul_precision("bfloat16"):
        cache.kept("doubling", compile_it)
    monkeypatch.setattr(cache, "_SOURCE", "another release")
    cache.kept("doubling", compile_it)
    assert compile_it.count == len(os.listdir(folder)) == 3


@pytest.mark.parametrize("fault", ["open to others", "a link"])
def test_a_folder_that_is_not_private_is_not_read(folder, fault):
    compile_it = Doubling()
    cache.kept("doubling", compile_it)
    if fault == "a link":
        folder.symlink_to(folder.rename(folder.with_name("elsewhere")))
    else:
        folder.chmod(0o777)
    with pytest.warns(UserWarning, match="not private"):
        cache.kept("doubling", compile_it)
    assert compile_it.count == 2


def test_it_keeps_the_entries_last_used_and_no_other_file_is_touched(folder, monkeypatch):
    cache.kept("doubling", Doubling())
    [entry] = folder.iterdir()
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * entry.stat().st_size)
    (folder / "notes.txt").write_text("mine")
    compile_it = Doubling()
    for name in ("second", "doubling", "third", "doubling"):
        for path in folder.iterdir():  # a minute passes
            os.utime(path, (0, path.stat().st_mtime - 60))
        cache.kept(name, compile_it)
    assert compile_it.count == 2 and len(os.listdir(folder)) == 3
    assert (folder / "notes.txt").exists()


def test_cache_is_unused_where_its_owner_cannot_be_checked(folder, monkeypatch):
    monkeypatch.delattr(os, "getuid")  # as on Windows
    cache.kept("doubling", Doubling())
    monkeypatch.setenv(cache.VARIABLE, str(folder))
    with pytest.warns(UserWarning, match="owner cannot be checked"):
        cache.kept("doubling", Doubling())
    assert not folder.exists()


def test_source_digest_covers_subdirectories(tmp_path):
    (module := tmp_path / "priors" / "ridge.py").parent.mkdir()
    module.write_text("scale = 1")
    before = cache.compute_source_digest(tmp_path)
    module.write_text("scale = 2")
    assert cache.compute_source_digest(tmp_path) != before


def test_it_can_be_switched_off(folder, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, "")
    cache.kept("doubling", Doubling())
    assert not folder.exists()


def test_a_user_with_jaxs_own_cache_is_left_to_it(folder, tmp_path):
    code = "import plumbfit as pf; pf.Model('t ~ x', pf.datasets.sine(20)).fit(draws=50)"
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", code], env=os.environ | theirs, check=True)
    assert os.listdir(tmp_path / "jax") and not folder.exists()


def test_programs_with_rows_or_with_a_users_code_are_not_kept(folder, curve):
    pf.Model("t ~ x", curve).fit(form="plain", draws=50)
    assert not folder.exists()

    class Own(blocks.Fixed):
        pass

    for kind in (blocks.Fixed, Own):
        layout = forms.Layout(None, (), (), ((kind, ()),), ())
        assert kernel.Target(forms.whitened, layout, (), ()).is_ours == (kind is not Own)
