"""Hold draws to the exact posterior. Nothing here imports the programs that it checks."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from plumbfit.inference.oracle.chains import Chains, flat
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.modes import LatentOracle
from plumbfit.inference.verifier.hypers import Marginals, check_hypers
from plumbfit.inference.verifier.latent import check_modes
from plumbfit.inference.verifier.mixing import check_divergences, check_mixing
from plumbfit.inference.verifier.montecarlo import rank_scores
from plumbfit.inference.verifier.slopes import check_joint_slopes, check_slopes
from plumbfit.inference.verifier.verdict import EFFECTS, HYPERS, Check, Verdict
from plumbfit.inference.verifier.weights import check_weights

LEAST_POINTS = 50  # that importance sampling must be worth
MOST_GIVEN = 8  # hyperparameters that the weights are tested against
MOST_ROUNDING = 0.15  # posterior sds, which add 2% to the variance of one direction
UNTESTED_SCALES = (
    "the horseshoe's scales: tested in location and spread. Their tails, and whether the "
    "chains found every set of columns that could explain the rows, are not tested"
)


def verify(
    oracle: Oracle, chains: Chains, extra: Sequence[Check] = (), effects: Sequence[str] = ()
) -> Verdict:
    """Test the draws, and give the verdict on those tests and on any `extra` checks.

    `effects` names each group effect that the sampler drew, in the chains' order.
    """
    spec = oracle.route.spec
    exact = Marginals(oracle) if spec.free and oracle.points.effective else None
    scores = _scores(exact, chains.theta, spec.free)
    names = exact.names if exact else [spec.hypers[i].name for i in spec.free]
    given = {name: scores[..., k] for k, name in enumerate(names[:MOST_GIVEN])}
    with ThreadPoolExecutor(1) as pool:  # the weights' tests spend their time outside the GIL
        of_weights = pool.submit(_test_weights, oracle, chains, given, effects)
        hyper_checks, hyper_power = _test_hypers(oracle, exact, chains, scores)
        mixing = check_mixing(*_sampled_by_name(oracle, chains), _effects_by_name(chains, effects))
        weight_checks, weight_power = of_weights.result()
    checks = weight_checks + hyper_checks
    if all(check.status == "not tested" for check in checks):
        checks.append(Check("coverage", "draws", "inconclusive", "nothing sampled could be tested"))
    effects_tested = any(check.quantity == EFFECTS for check in checks)
    checks += _untested_effects(oracle, len(effects) if effects_tested else 0)

    if isinstance(oracle, LatentOracle):
        checks += check_modes(oracle, chains)
    if not spec.has_marginals:
        checks.append(Check("marginals", HYPERS, "not tested", UNTESTED_SCALES))
    checks += mixing
    if "diverging" in chains.stats:
        checks.append(check_divergences(chains.stats["diverging"]))

    missable = ", ".join(weight_power + hyper_power)
    power = f"Smaller errors than these could be missed: {missable}." if missable else ""
    return Verdict((*checks, *extra), power, _reference(oracle))


def _scores(exact: Marginals | None, theta: np.ndarray, free: list[int]) -> np.ndarray:
    """The free hyperparameters' normal scores: by their exact marginals, or else by rank."""
    if exact:
        return exact.scores(theta)
    return rank_scores(theta[..., free[:MOST_GIVEN]]) if free else theta[..., :0]


def _test_hypers(
    oracle: Oracle, exact: Marginals | None, chains: Chains, scores: np.ndarray
) -> tuple[list[Check], list[str]]:
    """The checks, and what they could have missed."""
    if not oracle.route.spec.free:
        return [], []
    if isinstance(oracle, LatentOracle):
        return check_joint_slopes(oracle, chains)
    if exact and oracle.points.effective >= LEAST_POINTS:
        return check_hypers(exact, chains.theta, scores)
    return check_slopes(oracle, chains.theta)


def _test_weights(
    oracle: Oracle, chains: Chains, scores: dict[str, np.ndarray], effects: Sequence[str]
) -> tuple[list[Check], list[str]]:
    """The checks of the weights and effects, or the reason for none, and what they could miss."""
    if chains.form == "collapsed":
        return [Check("weights", "w", "not tested", "the weights: drawn exactly, not tested")], []
    rounding = float(chains.stats.get("rounding", 0))
    if rounding > MOST_ROUNDING:
        cause = f"the weights have too few digits to test: rounding moves a draw {rounding:.2g} sd"
        return [Check("precision", "w", "inconclusive", cause)], []
    if not oracle.route.spec.names and not effects:
        return [], []
    return check_weights(oracle, chains, scores, effects)


def _untested_effects(oracle: Oracle, tested: int) -> list[Check]:
    """A note on the factors whose effects are not among the `tested` ones."""
    route = oracle.route
    if not route.spec.varying or tested >= route.stats.ZZ.shape[0]:
        return []
    untested = route.factors[:1] if tested else route.factors
    left = ", ".join(route.spec.varying[f].name for f in untested)
    cause = f"the effects of {left}: integrated out of every test, not tested themselves"
    return [Check("effects", EFFECTS, "not tested", cause)]


def _sampled_by_name(
    oracle: Oracle, chains: Chains
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The sampled hyperparameters and the sampled weights, as reported, each (chain, draw)."""
    spec = oracle.route.spec
    reported = spec.report(flat(chains.theta))
    hypers = {spec.hypers[i].name: reported[spec.hypers[i].name] for i in spec.free}
    weights = {}
    if chains.form != "collapsed":
        weights = dict(zip(spec.names, spec.written(flat(chains.coordinates)).T, strict=True))
    pruned = not spec.sds(oracle.theta[None]).all()  # then a constant is no fault

    def by_chain(series: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        shape = chains.theta.shape[:2]
        return {name: x.reshape(shape) for name, x in series.items() if not pruned or np.ptp(x)}

    return by_chain(hypers), by_chain(weights)


def _effects_by_name(chains: Chains, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The sampled group effects, each (chain, draw). Those with an sd of zero are left out."""
    if not names:
        return {}
    each = (effect for x in chains.effects for effect in np.moveaxis(x, 2, 0))
    return {name: effect for name, effect in zip(names, each, strict=True) if effect.any()}


def _reference(oracle: Oracle) -> str:
    """In words, what the draws were tested against."""
    worth = oracle.points.effective
    if not oracle.route.gaussian:
        return "the closed form given each row's latent value, and the exact density's slopes"
    if not oracle.route.spec.free:
        return "the closed form"
    if worth < LEAST_POINTS:
        return "the exact density's slopes"
    if worth < np.inf:
        return f"importance sampling ({worth:,.0f} effective points)"
    return "quadrature"
