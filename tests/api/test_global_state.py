"""No call changes a process-wide setting, even when calls overlap on several threads."""

import logging
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier, Event

import jax
import matplotlib
import numpy as np
import numpyro.distributions as dist
import pytest
from threadpoolctl import threadpool_info

import plumbfit as pf
from plumbfit.progress import stage
from plumbfit.warning_scope import NewLevelWarning, emit_warning, suppress_warnings

TIMEOUT_SECONDS = 60


def get_global_state():
    return {
        "filters": list(warnings.filters),
        "matplotlib": {k: v for k, v in dict.items(matplotlib.rcParams) if k != "backend"},
        "numpy": np.geterr(),
        "blas": [library["num_threads"] for library in threadpool_info()],
        "jax": dict(jax.config.values),
        "numpyro": dist.Normal()._validate_args,  # noqa: SLF001
        "log handlers": list(logging.root.handlers),
    }


@pytest.mark.study
def test_concurrent_fits_and_reports_leave_global_state_unchanged(panel, tmp_path):
    def fit_and_report(index):
        fit = pf.Model(("y ~ x", "y ~ x + (1 | g)")[index % 2], panel).fit(draws=100, chains=2)
        if index < 2:
            fit.report(tmp_path / f"{index}.html")
        return fit.summary()

    import arviz_plots  # noqa: F401  (importing a dependency may install that library's filters)

    pf.Model("y ~ x", panel).fit("exact").summary()
    before = get_global_state()
    with ThreadPoolExecutor(4) as pool:
        summaries = list(pool.map(fit_and_report, range(4)))
    assert get_global_state() == before
    assert summaries[0].equals(summaries[2]) and summaries[1].equals(summaries[3])


def test_filter_leaked_by_interleaved_dependencies_is_removed():
    both_inside, first_entered, first_exited = Barrier(2), Event(), Event()

    @stage("first")
    def run_first():
        with warnings.catch_warnings(action="ignore"):
            first_entered.set()
            both_inside.wait(TIMEOUT_SECONDS)
        first_exited.set()

    @stage("second")
    def run_second():
        first_entered.wait(TIMEOUT_SECONDS)
        with warnings.catch_warnings():
            both_inside.wait(TIMEOUT_SECONDS)
            first_exited.wait(TIMEOUT_SECONDS)

    before = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda run: run(), [run_first, run_second]))
    assert warnings.filters == before


def test_filter_added_deliberately_during_overlapping_calls_is_kept():
    with stage("first"), ThreadPoolExecutor(1) as pool:
        pool.submit(stage("second")(lambda: None)).result()
        warnings.simplefilter("error", NewLevelWarning)
    assert warnings.filters[0][2] is NewLevelWarning


def test_suppression_covers_only_its_own_thread_and_categories():
    with pytest.warns() as caught, suppress_warnings(NewLevelWarning):
        emit_warning("suppressed", NewLevelWarning)
        emit_warning("other category")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(emit_warning, "other thread", NewLevelWarning)
    assert [str(warning.message) for warning in caught] == ["other category", "other thread"]


@pytest.mark.parametrize("values", [[0.0, 1.0], np.linspace(1e-12, 2e-12, 30)])
def test_check_plot_does_not_warn_of_binary_data(curve, values):
    data = curve.assign(t=np.resize(values, len(curve)))
    fit = pf.Model("t ~ x", data).fit("exact")
    with warnings.catch_warnings(action="error", category=UserWarning):
        observed = fit.plot("check").axes[3].lines[-1].get_xdata()
    np.testing.assert_allclose(
        [min(observed), max(observed)], [min(values), max(values)], 0.01, 1e-15
    )


def test_source_calls_no_context_manager_that_swaps_process_wide_state():
    packages = (pf, pf.analysis, pf.design, pf.inference, pf.models, pf.tables)
    paths = {path for package in packages for path in Path(package.__file__).parent.rglob("*.py")}
    call = re.compile(rb"(catch_warnings|rc_context)\(")
    callers = {path.name for path in paths if call.search(path.read_bytes())}
    assert callers == {"cli.py"}  # the command line owns its process
