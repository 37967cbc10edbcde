"""Another sampler's sites, matched to the model and put in the verifier's coordinates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plumbfit.design.design import Factor
from plumbfit.inference.oracle.chains import Chains, flat
from plumbfit.inference.oracle.exact import Oracle
from plumbfit.inference.oracle.modes import oracle_for
from plumbfit.inference.oracle.route import Route
from plumbfit.inference.verifier.labels import get_labels, match_labels
from plumbfit.inference.verifier.sites import sites_of
from plumbfit.models.blocks import Mixed
from plumbfit.models.hypers import Hyper
from plumbfit.models.spec import Spec

LEAST_DRAWS = 16
MOST_SHOWN = 12
STREAM = 11  # keeps the mixing variables' random numbers apart from others


def read(
    route: Route, factors: Sequence[Factor], draws: Any, names: Mapping[str, Any] | None
) -> tuple[Oracle, Chains, str]:
    """The oracle, the draws of all that it can test, and which site gave what."""
    if not isinstance(names, Mapping | None):
        raise ValueError(f"names must map ours to yours, as {{'sigma': 's'}} does, not {names!r}")
    spec = route.spec
    sites, diverging = sites_of(draws)
    matcher = _Matcher(spec, factors, sites, names or {})
    runs = matcher.weights()
    values = matcher.hyperparameters()
    effects = [matcher.effects(factor) for factor in factors]
    shape = matcher.shape()
    n = shape[0] * shape[1]
    nothing = np.empty((*shape, 0))
    w = np.concatenate([nothing, *runs], axis=2)

    coordinates = spec.written.invert(flat(w))
    values |= _mixing(spec, coordinates, values)

    absent = [factor.name for factor, own in zip(factors, effects, strict=True) if own is None]
    if absent and not route.gaussian:
        raise matcher.mismatch(f"Under this noise no test can be made without effects({absent[0]})")
    oracle = oracle_for(route, n)
    try:
        theta = spec.read(values, oracle.theta, n).reshape(*shape, -1)
    except np.linalg.LinAlgError:
        raise ValueError("the draws' correlations do not form a correlation matrix") from None
    for i in set(spec.free) & set(spec.noise.transformed):
        _check_possible(spec.hypers[i], spec.hypers[i].stated(theta[..., i]))
    stats = {"rounding": _rounding(oracle, flat(w))}
    if diverging is not None:
        stats["diverging"] = np.asarray(diverging) > 0

    working = {
        f: (written @ spec.varying[f].change.T).reshape(*shape, -1)
        for f, written in enumerate(effects)
        if written is not None
    }
    others = largest = None
    if factors and all(f in working for f in route.kept):  # each is tested given the smaller ones
        others = np.concatenate([nothing, *(working[f] for f in route.kept)], axis=2)
        largest = None if route.eliminated is None else working.get(route.eliminated)
    coordinates = coordinates.reshape(w.shape)
    return oracle, Chains(theta, coordinates, "foreign", stats, others, largest), matcher.told()


def _mixing(
    spec: Spec, coordinates: np.ndarray, given: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Draws of the heavy-tailed priors' mixing variables, where the sampler had none.

    Each comes from its exact conditional, so right draws of the weights give right draws of both.
    """
    rng = np.random.default_rng([STREAM, *coordinates[:1].ravel().view(np.uint64).tolist()[:8]])
    drawn: dict[str, np.ndarray] = {}
    for block in spec.blocks:
        if isinstance(block, Mixed):
            names = [spec.hypers[i].name for i in block.hypers]
            mixing = block.draw_mixing(coordinates[:, block.columns], rng)
            drawn |= dict(zip(names, mixing.T, strict=True))
    return {name: x for name, x in drawn.items() if name not in given}


class _Matcher:
    """Finds the site for each quantity. A site serves one quantity only."""

    def __init__(
        self, spec: Spec, factors: Sequence[Factor], sites: dict[str, Any], names: Mapping[str, Any]
    ) -> None:
        self.spec, self.sites, self.names = spec, sites, names
        mixing = {i for block in spec.blocks if isinstance(block, Mixed) for i in block.hypers}
        absent = {i for i in mixing if spec.hypers[i].name not in sites}
        self.free = [spec.hypers[i] for i in spec.free if i not in absent]
        self.options = [hyper.names for hyper in self.free]
        self.used: dict[str, str] = {}  # for each site, what it gave
        self.shapes: set[tuple[int, ...]] = set()
        known = {"w", *spec.names, *(f"effects({factor.name})" for factor in factors)}
        if unknown := names.keys() - known.union(*self.options):
            raise self.mismatch(f"The model has nothing free named {min(unknown)!r}")

    def mismatch(self, fault: str) -> ValueError:
        weights = f"w ({len(self.spec.names)}: {', '.join(self.spec.names[:MOST_SHOWN])})"
        ours = ", ".join([weights, *map(" or ".join, self.options)])
        theirs = ", ".join(f"{k} {np.shape(x)}" for k, x in [*self.sites.items()][:40]) or "nothing"
        return ValueError(
            f"{fault}. The model needs {ours}, each shaped (chain, draw, ...). The draws hold "
            f"{theirs}. Map ours to yours with names={{'w': ['a', 'b'], 'sigma': 's'}}."
        )

    def take(self, site: str, ours: str) -> np.ndarray:
        """(chain, draw, k): a site's draws, which are to give our quantity."""
        if not isinstance(site, str) or site not in self.sites:
            raise self.mismatch(f"The draws have no {site!r}")
        if site in self.used:
            raise self.mismatch(f"{site!r} cannot give both {self.used[site]} and {ours}")
        try:
            x = np.asarray(self.sites[site], float)
        except (TypeError, ValueError):
            raise ValueError(f"the draws of {site!r} are not an array of numbers") from None
        if x.ndim < 2 or x.shape[1] < LEAST_DRAWS or not len(x):
            raise self.mismatch(
                f"{site!r} needs at least {LEAST_DRAWS} draws along its second axis"
            )
        if not np.isfinite(x).all():
            raise ValueError(f"the draws of {site!r} hold NaN or infinity")
        self.used[site] = ours
        self.shapes.add(x.shape[:2])
        return x.reshape(*x.shape[:2], int(np.prod(x.shape[2:])))

    def shape(self) -> tuple[int, ...]:
        if len(self.shapes) != 1:
            raise self.mismatch("The shapes do not match")
        return next(iter(self.shapes))

    def weights(self) -> list[np.ndarray]:
        """Runs of the weights, in order."""
        ours, names = self.spec.names, self.names
        given = names.keys() | (self.sites.keys() if "w" not in self.sites else set())
        singly = given & {*ours} or not ours
        joined = names.get("w", [names.get(name, name) for name in ours] if singly else "w")
        parts, start = [], 0
        for site in [joined] if isinstance(joined, str) else joined:
            parts.append(self.take(site, "w"))
            these = ours[start : start + parts[-1].shape[2]]
            self.used[site] = these[0] if len(these) == 1 else "w"
            start += parts[-1].shape[2]
        if start != len(ours):
            raise self.mismatch("The shapes do not match")
        if isinstance(joined, str):
            labels = get_labels(self.sites[joined], -1)
            return [parts[0][..., match_labels(joined, labels, ours)]]
        return parts

    def hyperparameters(self) -> dict[str, np.ndarray]:
        """Flat draws, each by our name for the scale that it is on."""
        values = {}
        transformed = [self.spec.hypers[i] for i in self.spec.noise.transformed]
        for hyper in self.free:
            options = hyper.names
            name, site = self._hyper_site(options)
            x = self.take(site, name)
            if x.shape[2] != 1:
                raise self.mismatch("The shapes do not match")
            if hyper.is_scale or hyper not in transformed:
                _check_possible(hyper, x, name)
            if len(options) > 1:
                self.used[site] += " (a precision)" if name == options[0] else " (an sd)"
            values[name] = x.ravel()
        return values

    def _hyper_site(self, options: Sequence[str]) -> tuple[str, str]:
        """Our name, and their site. Only a spare site of one number a draw is taken by its name."""
        for name in options:
            if name in self.names and self.names[name] not in self.used:
                return name, self.names[name]
        claimed = {s for v in self.names.values() for s in np.ravel(v).tolist()} | self.used.keys()
        found = [
            name
            for name in options
            if name in self.sites.keys() - claimed and np.prod(np.shape(self.sites[name])[2:]) == 1
        ]
        if len(found) > 1:
            precision, sd = (np.ravel(self.sites[name]) for name in found)
            if precision.shape != sd.shape or not np.allclose(precision * sd**2, 1, rtol=1e-3):
                raise self.mismatch(
                    f"The sites {found[0]!r} and {found[1]!r} are not one quantity as a precision "
                    f"and as an sd; say which to read, as with names={{{found[1]!r}: {found[1]!r}}}"
                )
        name = found[0] if found else options[-1]
        return name, self._spelt(name)

    def _spelt(self, name: str) -> str:
        """Our name as the draws have it. In netCDF it has another slash."""
        return name if name in self.sites else name.replace("/", "∕")

    def effects(self, factor: Factor) -> np.ndarray | None:
        """(chain, draw, levels, q): a factor's effects as written, if the draws hold them."""
        ours = f"effects({factor.name})"
        if ours not in self.names and self._spelt(ours) not in self.sites:
            return None
        given = self.names.get(ours, self._spelt(ours))
        sites = [given] if isinstance(given, str) else list(given)
        parts = [self._read_effects(site, ours, factor) for site in sites]
        self.shape()
        if sum(part.shape[3] for part in parts) != len(factor.names):
            raise self.mismatch(f"{ours} needs {', '.join(factor.names)} for each level")
        return np.concatenate(parts, axis=3)

    def _read_effects(self, site: str, quantity: str, factor: Factor) -> np.ndarray:
        """Return one site's effects as (chain, draw, level, term), in the model's order."""
        x, values = self.take(site, quantity), self.sites[site]
        shape = np.shape(values)
        level_count, term_count = len(factor.levels), len(factor.names)
        level_axis, term_axis = 2, 3
        if shape[2:] == (term_count, level_count) and (
            term_count != level_count or set(get_labels(values, 2)) == set(factor.names)
        ):  # as in Stan's usual matrix[K, J]
            level_axis, term_axis = 3, 2
        elif shape[2:3] != (level_count,):
            raise self.mismatch(
                f"{site!r} must have the {level_count} levels of {factor.name} first"
            )
        x = np.moveaxis(x.reshape(shape), level_axis, 2).reshape(*shape[:2], level_count, -1)
        x = x[:, :, match_labels(site, get_labels(values, level_axis), factor.levels.text)]
        if len(shape) == 4 and shape[term_axis] == term_count:
            x = x[..., match_labels(site, get_labels(values, term_axis), factor.names)]
        return x

    def told(self) -> str:
        pairs = [f"{ours} from {site!r}" for site, ours in self.used.items()]
        if len(pairs) > 2 * MOST_SHOWN:
            pairs[MOST_SHOWN:-MOST_SHOWN] = ["..."]
        return ", ".join(pairs)


def _check_possible(hyper: Hyper, x: np.ndarray, name: str = "") -> None:
    low, high = hyper.limits
    if not ((low < x) & (x < high)).all():
        raise ValueError(
            f"the draws of {name or hyper.name!r} include impossible values; "
            "are they on the right scale?"
        )


def _rounding(oracle: Oracle, w: np.ndarray) -> np.ndarray:
    """How many posterior sds a draw moves by being stored as float32, or with six to nine digits.

    Where columns are nearly collinear it can be many, through no fault of the sampler's.
    """
    w, step = w[:: len(w) // 16], None
    with np.errstate(all="ignore"):
        if (w.astype(np.float32) == w).all():
            step = np.spacing(abs(w).astype(np.float32))
        for digits in (9, 8, 7, 6):
            unit = 10 ** (np.floor(np.log10(abs(w) + 1e-290)) + 1 - digits)
            step = unit if (abs(w / unit - np.round(w / unit)) < 1e-5).all() else step
        if step is None or not w.size:
            return np.array(0.0)
        both = np.stack([w, w + step * np.random.default_rng(0).uniform(-0.5, 0.5, w.shape)])
        a = oracle.route.spec.written.invert(flat(both))
        u = oracle.at_peak.whiten(a).reshape(both.shape)
        return np.sqrt(np.nansum((u[1] - u[0]) ** 2) / len(w))
