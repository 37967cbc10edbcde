"""What a user is told of slow or large work, and the threads that share it."""

import sys
import time
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import plumbfit as pf
from plumbfit import costs, progress
from plumbfit.inference.oracle import route, threads
from plumbfit.progress import QUIET_SECONDS  # as it is before the tests lengthen it


def test_a_slow_call_names_its_stages_and_a_quick_one_is_silent(monkeypatch, capsys):
    monkeypatch.delenv("TQDM_DISABLE")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(progress, "QUIET_SECONDS", QUIET_SECONDS)
    with progress.stage("quick"):
        pass
    assert capsys.readouterr() == ("", "")

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    shown = ""
    with progress.stage("fitting"), progress.stage("sampling", 4) as sampling:
        sampling.done = 1
        for _ in range(3000):
            time.sleep(0.01)
            if "fitting, sampling 25%" in (shown := shown + capsys.readouterr().err):
                break
    assert "fitting, sampling 25%" in shown and not progress._open  # noqa: SLF001


@pytest.mark.parametrize(("disable", "line_count"), [("", 1), ("1", 0)])
def test_a_log_gets_occasional_whole_lines(monkeypatch, capsys, disable, line_count):
    monkeypatch.setenv("TQDM_DISABLE", disable)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.01)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.stage("fitting"):
        time.sleep(0.5)
    assert capsys.readouterr().err == "plumbfit: [00:00] fitting\n" * line_count


def test_every_part_of_a_fit_is_a_stage(panel, monkeypatch):
    names, make = set(), progress.Stage
    monkeypatch.setattr(progress, "Stage", lambda name, total: names.add(name) or make(name, total))
    pf.Model("y ~ x + (1 | g)", panel).fit().check()
    expected = {"building the model", "optimising", "integrating", "sampling", "verifying"}
    assert names >= expected | {"drawing the weights", "checking"}
    names.clear()
    pf.Model("y ~ x", panel).validate(3)
    assert names >= {"validating", "folds"}


def test_long_work_warns_before_it_starts(panel, monkeypatch):
    model = pf.Model("y ~ x + (1 | g)", panel)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.fit("exact")
        monkeypatch.setattr(costs, "LONG_SECONDS", 10)
        monkeypatch.setattr("plumbfit.inference.sampler.nuts.run", None)
        with pytest.raises(UserWarning, match=r"sampling may take about [\d,]+ minutes"):
            model.fit(draws=10**7, chains=1)
        with pytest.raises(UserWarning, match="the other folds may take"):
            for _ in progress.counted("folds", range(10**6)):
                time.sleep(0.001)
        monkeypatch.setattr(costs, "LONG_SECONDS", 0)
        for method in ("exact", "reml"):
            with pytest.raises(UserWarning, match="this fit may take"):
                model.fit(method)
        with pytest.raises(UserWarning, match="building a model of 90 rows and 2 columns"):
            pf.Model("y ~ x", panel)


def test_work_beyond_the_memory_is_refused_at_once():
    rng = np.random.default_rng(0)
    model = pf.Model.from_matrix(rng.normal(size=(100, 90)), rng.normal(size=100))
    with pytest.raises(MemoryError, match=r"10,000,000,000 draws would need at least [\d,.]+ GB"):
        model.fit(draws=10**7, chains=1000)
    fit = pf.Model("t ~ x", pf.datasets.sine(5000)).fit("exact", draws=10**7, chains=100)
    with pytest.raises(MemoryError, match="draws at 5,000 rows"):
        fit.draws()
    with pytest.raises(MemoryError, match="leave out predictive"):
        fit.to_idata(predictive=True)


def test_threads_change_no_result_and_leave_blas_as_it_was(panel, monkeypatch):
    monkeypatch.setattr(route, "SHARED_FROM", 0)
    model = pf.Model("y ~ x + (1 | g) + (1 | h)", panel)
    draws = []
    for limit in (1, 2):
        with threadpool_limits(limit):
            allowed = threads.allowed()
            draws.append(model.fit("exact").draws())
            with pytest.raises(ZeroDivisionError):
                threads.shared(lambda x: 1 / x, [1, 0], limit)
            assert threads.allowed() == allowed
    assert_allclose(*draws, rtol=1e-9)
