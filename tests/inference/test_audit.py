"""A fault in any short cut of the fast route is caught as the fit is made."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import plumbfit as pf
from plumbfit.inference.oracle import groups
from plumbfit.inference.oracle import spectral as spectral_route
from plumbfit.inference.oracle.crossed import Crossed
from plumbfit.inference.oracle.grouped import Grouped
from plumbfit.models.affine import Affine


def grouped(sizes, crossed=0):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, h = rng.normal(size=len(g)), rng.integers(crossed + 1, size=len(g))
    y = x + rng.normal(size=len(sizes))[g] + rng.normal(size=crossed + 1)[h]
    data = {"g": g, "h": h, "x": x, "y": y + rng.normal(size=len(g))}
    return pf.Model("y ~ x + (1 | g)" + (" + (1 | h)" if crossed else ""), data)


def matrix(rows, columns):
    rng = np.random.default_rng(0)
    Phi = rng.normal(size=(rows, columns))
    return pf.Model.from_matrix(Phi, Phi[:, :3].sum(axis=1) + rng.normal(size=rows), beta=1.0)


def smooth():
    return pf.Model("t ~ spline(x, 8) + (1 | g)", pf.datasets.sine(60).assign(g=[1, 2, 3] * 20))


def after(patch, owner, name, spoil):
    """Spoil what a property gives."""
    original = vars(owner)[name]
    compute = original.fget if isinstance(original, property) else original.func
    patch.setattr(owner, name, property(lambda self: spoil(compute(self))))


def pooled(patch):
    after(patch, Grouped, "pooled", lambda units: replace(units, count=units.count / 2))


def summed(patch):
    after(patch, Grouped, "summed", lambda sums: replace(sums, grams=1.01 * sums.grams))


def interpolated(patch):
    right = Grouped.interpolated
    patch.setattr(Grouped, "interpolated", lambda route: (1.01 * right(route)[0], right(route)[1]))


def spectral(patch):
    svd = spectral_route.svd
    patch.setattr(spectral_route, "svd", lambda X: (svd(X)[0], 1.01 * svd(X)[1], svd(X)[2]))


def wide(patch):
    svd = spectral_route.svd
    patch.setattr(spectral_route, "svd", lambda X: (svd(X)[0], svd(X)[1], 1.01 * svd(X)[2]))


def unseen(patch):
    right = groups.partition

    def partition(spec, stats):
        parts = right(spec, stats)
        return replace(
            parts, inner=parts.inner[parts.inner != 2], unseen=np.append(2, parts.unseen)
        )

    patch.setattr(groups, "partition", partition)


def sparse(patch):
    after(patch, Crossed, "products", lambda products: 0.99 * products)


# For each fault: a model, and whether its route takes that short cut.
FAULTS = {
    pooled: (
        lambda: grouped(np.resize([2, 3, 4, 5, 6], 400)),
        lambda r: len(r.pooled.count) < 400 and not r.summed,
    ),
    summed: (lambda: grouped(np.arange(300) % 60 + 1), lambda r: r.summed),
    interpolated: (lambda: grouped(np.arange(300) % 60 + 1), lambda r: r.interpolated()),
    spectral: (lambda: matrix(50, 8), lambda r: len(r.outer) == 8),
    wide: (lambda: matrix(30, 700), lambda r: r.wide),
    unseen: (smooth, lambda r: r.unseen.size),
    sparse: (lambda: grouped(np.full(300, 6), crossed=160), lambda r: isinstance(r, Crossed)),
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_in_each_short_cut_is_caught(fault, monkeypatch):
    make, taken = FAULTS[fault]
    assert taken(make().problem.route)
    right = make().fit("exact", draws=50) if fault is not sparse else make().fit("reml", draws=50)
    assert right.audit.status == "pass"
    rowless = pf.Model.of(replace(make().problem, source=None))
    draws = right.to_idata(predictive=False)
    draws = {name: x.values for name, x in draws.posterior.data_vars.items()}
    for name in ("sigma", "sd(Intercept|g)", "sd(Intercept|h)") if fault is sparse else ():
        draws[name] = np.full((4, 50), right.hyper[name])
    fault(monkeypatch)
    methods = {spectral: ["exact", "ml"], wide: ["exact"], sparse: ["ml", "reml"]}
    for method in methods.get(fault, ["exact", "ml", "reml"]):
        with pytest.raises(RuntimeError, match="by a plain one from the rows"):
            make().fit(method)
    failed = rowless.verify(draws).checks.query("status == 'fail'")
    assert ("route", "sums") in zip(failed.check, failed.quantity, strict=True)


def test_nuts_fails_on_a_fault_that_the_oracle_shares(monkeypatch):
    pooled(monkeypatch)
    verdict = FAULTS[pooled][0]().fit().verdict
    assert verdict.status == "fail"
    assert [reason.split(":")[0] for reason in verdict.reasons] == ["route"]


def test_weights_reported_wrongly_are_caught(curve):
    model = pf.Model("t ~ x", curve)
    written = model.spec.written
    spec = replace(model.spec, written=Affine(written.origin, 1.001 * written.basis))
    with pytest.raises(RuntimeError, match="as reported"):
        pf.Model.of(replace(model.problem, spec=spec)).fit("exact")


@pytest.mark.parametrize("seed", range(12))
def test_right_routes_pass_at_any_scale_and_precision(seed):
    rng = np.random.default_rng(seed)
    n, unit, noise = 80, 10.0 ** rng.integers(-30, 30), 10.0 ** rng.integers(-4, 1)
    data = pd.DataFrame({"x": 1e3 + rng.random(n), "g": rng.integers(8, size=n)})
    data["y"] = unit * (1e3 + data.x + rng.normal(size=8)[data.g] + noise * rng.normal(size=n))
    for terms in ("x + C(g)", "powers(x, 4) + C(g)", "spline(x) + (1 | g)", "x + (x | g)"):
        for method in ("exact", "reml"):
            fit = pf.Model(f"y ~ {terms}", data, hyper="evidence").fit(method)
            assert fit.audit.status == "pass", (terms, method)
