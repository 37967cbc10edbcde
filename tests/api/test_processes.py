"""Full disks, interrupts, forks and narrow consoles, each in a process of its own."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX limits and signals")

START = "import plumbfit as pf\ndata = pf.datasets.sine(40)\nmodel = pf.Model('t ~ x', data)\n"


def run(code, folder, **environment):
    command, env = [sys.executable, "-c", START + code], os.environ | environment
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode("cp1252")


def test_a_full_disk_is_an_oserror_and_the_old_file_lives(tmp_path):
    code = """
import resource
model.fit("exact", draws=16).save("fit.nc")
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    model.fit("exact").save("fit.nc")
except OSError as error:
    print(error.filename, pf.load("fit.nc").posterior.shape)
"""
    assert run(code, tmp_path) == "fit.nc (4, 16)\n"
    assert os.listdir(tmp_path) == ["fit.nc"]


def test_an_interrupt_ends_the_chains(tmp_path):
    code = """
import atexit, signal, threading, time
from plumbfit import progress
stages = []

def interrupt():
    while not stages or stages[0].done < 100:
        stages[:] = [stage for stage in progress._open if stage.name == "sampling"]
        time.sleep(0.001)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

threading.Thread(target=interrupt, daemon=True).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    model.fit(draws=2_000_000)
except KeyboardInterrupt:
    atexit.register(lambda: print(stages[0].done))  # by then every thread has ended
"""
    assert int(run(code, tmp_path)) < 5000  # of 40,000


def test_nuts_after_a_fork_says_to_spawn(tmp_path):
    code = """
import os
model.fit(draws=200)
if not (child := os.fork()):
    try:
        model.fit(draws=200)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""
    assert "get_context('spawn')" in run(code, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_forked_worker_fits_or_raises_according_to_the_parents_use_of_jax(tmp_path):
    code = """
import multiprocessing
import jax.numpy as jnp, numpyro, arviz_stats

def fit_in_worker():
    try:
        return model.fit(draws=200).method
    except RuntimeError as error:
        return str(error)

for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(fit_in_worker).get(timeout=90))
    jnp.zeros(2)
"""
    before, after = run(code, tmp_path).splitlines()
    assert before == "nuts" and "get_context('spawn')" in after


@pytest.mark.study
def test_nuts_ignores_the_default_device_and_leaves_it_set(tmp_path):
    code = """
import jax
from plumbfit.inference.sampler import kernel
default = jax.devices()[2]
jax.config.update("jax_default_device", default)
settings = dict(jax.config.values)
devices, run_chains = set(), kernel._chains

def record_devices(segment, *arguments):
    def run_segment(*inputs):
        outputs = segment(*inputs)
        devices.update(device.id for x in jax.live_arrays() for device in x.devices())
        return outputs
    return run_chains(run_segment, *arguments)

kernel._chains = record_devices
for _ in range(2):  # the second fit reads the compilation cache
    kernel.compiled.cache_clear()
    model.fit(draws=200)
print(devices, jax.config.values == settings, jax.numpy.zeros(1).device == default)
"""
    output = run(
        code, tmp_path, JAX_NUM_CPU_DEVICES="3", PLUMBFIT_CACHE_DIR=str(tmp_path / "cache")
    )
    assert output.split() == ["{0}", "True", "True"]


def test_everything_prints_on_a_windows_console(tmp_path):
    code = """
import numpy as np
Phi = np.vander(data.x, 2)
models = [
    pf.Model("t ~ x", data, alpha="Gamma(1, 1)"),
    pf.Model.from_matrix(Phi, data.t, priors={"w": ([0, 1], [[2, 1], [1, 2]])}),
]
for model in models:
    fit = model.fit("exact")
    verdict = model.verify(fit)
    print(model, fit, fit.check(), verdict, verdict.checks.to_string())
"""
    assert run(code, tmp_path, PYTHONIOENCODING="cp1252").count("Verdict: pass") == 2


def test_nuts_runs_after_arviz_has_half_loaded_numpyro(tmp_path):
    code = "import arviz_stats, numpyro.distributions\nprint(model.fit().verdict.status)"
    assert run(code, tmp_path).split() == ["pass"]


def test_a_process_ends_though_its_batches_were_left_unfinished(tmp_path):
    code = """
from plumbfit import progress
from plumbfit.tables import files
files.SMALL_BYTES = 0
data.to_csv("new.csv", index=False)
batches = model.fit("exact").predict_batches("new.csv")
print(len(next(batches)), len(progress._open), progress._line.locked())
"""
    assert run(code, tmp_path).split() == ["40", "1", "False"]
