"""Tests of weights and group effects. Given its θ, a draw must whiten to standard normals u."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from plumbfit.inference.oracle.chains import Chains, flat
from plumbfit.inference.oracle.conditional import Conditional
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.latent import LatentRoute
from plumbfit.inference.verifier import latent
from plumbfit.inference.verifier.findings import about_effects, about_weights
from plumbfit.inference.verifier.montecarlo import thinning
from plumbfit.inference.verifier.normality import check_normal, slowest_time
from plumbfit.inference.verifier.verdict import EFFECTS, Check

SECONDS = 3.0  # the budget for whitening draw by draw
HEAVY_OVERHEAD = 5e-3  # seconds, for each draw on a route that whitens few at once
WORKSPACE = 16  # cells of memory allowed for each value that is whitened
WILD = 1e30  # whitened values are clipped here, so that their powers stay finite
OTHER_PRIOR = "the sampler may have used another prior"
OTHER_PRIOR_OR_MEAN = f"{OTHER_PRIOR}, or a centered model whose mean was not subtracted"
LIKELY_CAUSES = {  # by check and quantity
    ("given theta", "w"): OTHER_PRIOR,
    ("given theta", EFFECTS): OTHER_PRIOR_OR_MEAN,
    ("location", EFFECTS): OTHER_PRIOR_OR_MEAN,
}


def check_weights(
    oracle: Oracle, chains: Chains, hypers: dict[str, np.ndarray], effects: Sequence[str] = ()
) -> tuple[list[Check], list[str]]:
    """The checks, and what they could have missed.

    `hypers` holds normal scores (chain, draw), and `effects` names the group effects to test.
    """
    step = 1
    if hypers or not oracle.route.gaussian:  # then each draw needs a factorisation of its own
        overhead = HEAVY_OVERHEAD if oracle.route.heavy else 0
        affordable = oracle.route.evaluations_in(SECONDS, overhead)
        step = thinning(chains.theta.shape, affordable, sticky=not oracle.route.spec.has_marginals)
    with np.errstate(all="ignore"):
        white_weights, white_effects = _whiten_thinned(oracle, chains, step, len(effects))
    scores = {name: g[:, ::step] for name, g in hypers.items()}

    describe = partial(about_weights, oracle)
    checks, power = _check("w", white_weights, describe, [chains.coordinates], step, scores)
    if effects:
        whole = chains.effects
        describe = partial(about_effects, effects)
        more_checks, more_power = _check(EFFECTS, white_effects, describe, whole, step, scores)
        checks += more_checks
        power += more_power
    if chains.form == "foreign":
        checks = [_add_likely_cause(check) for check in checks]
    return checks, power


def _add_likely_cause(check: Check) -> Check:
    """Append the usual explanation to a failed check of another sampler's draws."""
    cause = LIKELY_CAUSES.get((check.check, check.quantity))
    if cause is None or check.status != "fail":
        return check
    return replace(check, finding=f"{check.finding}; {cause}")


def _whiten_thinned(
    oracle: Oracle, chains: Chains, step: int, effects: int
) -> tuple[np.ndarray, np.ndarray]:
    """Every `step`-th draw of the weights and of so many effects, whitened: (chain, draw, k)."""
    theta = chains.theta[:, ::step]
    a = flat(chains.coordinates[:, ::step])
    drawn = [flat(x[:, ::step]) for x in chains.effects]
    white_weights = np.empty(a.shape)
    white_effects = np.empty((len(a), effects))
    cells = WORKSPACE * (a.shape[1] + effects)

    def whiten(where: slice, conditional: Conditional) -> None:
        white_weights[where] = conditional.whiten(a[where])
        if effects:
            kept = drawn[0][where]
            parts = [conditional.whiten_kept(a[where], kept)]
            if chains.largest is not None:
                c = np.hstack([kept, a[where, oracle.route.inner]])
                parts.append(conditional.whiten_eliminated(c, drawn[1][where]))
            white_effects[where] = np.hstack(parts)

    if isinstance(oracle.route, LatentRoute):
        for run in latent.conditionals(oracle.route, chains, step):
            whiten(*run)
    else:
        oracle.route.each_draw(whiten, flat(theta), cells)
    shape = theta.shape[:2]
    return white_weights.reshape(*shape, a.shape[1]), white_effects.reshape(*shape, effects)


def _check(
    quantity: str,
    u: np.ndarray,
    describe: Callable[[np.ndarray, np.ndarray], dict[str, str]],
    whole: list[np.ndarray],
    step: int,
    scores: dict[str, np.ndarray],
) -> tuple[list[Check], list[str]]:
    """Test u (chain, draw, k), which is every `step`-th draw of the arrays `whole`, whitened."""
    live = ~np.isnan(u).all(axis=(0, 1))  # a weight pruned to zero has nothing to test
    if not live.any():
        return [], []
    if not abs(u).max() < WILD:  # or some are NaN
        u = np.nan_to_num(u[..., live], nan=WILD).clip(-WILD, WILD)
    findings = describe(flat(u), live)
    if step == 1:
        return check_normal(quantity, u, findings, scores)

    # Few thinned draws would give a noisy time; the whole chains give a good one.
    time = slowest_time(np.concatenate(whole, axis=2)) / step
    checks, power = check_normal(quantity, u, findings, scores, time)
    return checks, [f"{text} (from {len(flat(u)):,} thinned draws)" for text in power]
