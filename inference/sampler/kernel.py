"""NumPyro's NUTS kernel, compiled once for each shape of program and run on threads."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import ceil, prod
from threading import Event, Lock
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo, constrain_fn, potential_energy

from plumbfit.importing import imported
from plumbfit.inference.oracle.threads import shared
from plumbfit.inference.sampler.cache import kept
from plumbfit.inference.sampler.chart import DEPTH, Attempt, Chart
from plumbfit.inference.sampler.runtime import raise_if_forked, use_cpu_float64
from plumbfit.inference.sampler.splitmix import key_from
from plumbfit.progress import Stage, stage
from plumbfit.resources import get_cpu_count

SEGMENT = 200  # steps in one call of the compiled function; the first call is the warm-up
STATS = ("potential_energy", "energy", "num_steps", "accept_prob", "diverging")

Draws = dict[str, np.ndarray]

_tracing_lock = Lock()  # all threads share NumPyro's handler stack and its validation flag


class Site(NamedTuple):
    """A site that NUTS moves."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Target:
    """A program, and its sites in the order in which they stand in NUTS's vector."""

    program: Callable[[Any, Any], Any]  # of the layout and the data
    layout: Any
    sites: tuple[Site, ...]
    outputs: tuple[str, ...]  # the sites whose values are kept
    depth: int = DEPTH  # the most doublings of a trajectory, which each attempt sets

    @property
    def size(self) -> int:
        """The length of NUTS's vector."""
        return sum(prod(site.shape) for site in self.sites)

    @property
    def is_ours(self) -> bool:
        """Whether plumbfit's own source and the layout decide the program, and it holds no data."""
        blocks = () if self.layout is None else (kind for kind, _ in self.layout.blocks)
        return all(
            code.__module__.startswith("plumbfit.models.") for code in (self.program, *blocks)
        )

    def bound(self, data: Any, vector: Any) -> tuple[Any, ...]:
        """The arguments of NumPyro's `potential_energy`, at some unconstrained values."""
        ends = np.cumsum([prod(site.shape) for site in self.sites])
        parts = zip(self.sites, jnp.split(vector, ends[:-1]), strict=True)
        values = {site.name: x.reshape(site.shape) for site, x in parts}
        return self.program, (self.layout, data), {}, values


class Carry(NamedTuple):
    """What one segment of a chain hands to the next."""

    position: Any
    potential: Any
    gradient: Any
    step_size: Any

    @classmethod
    def first(cls, position: np.ndarray) -> Carry:
        """The start counts as hopeless, so the first step leaves it and nothing is traced twice."""
        return cls(position, np.float64(1e300), np.zeros(len(position)), np.float64(0.1))


def _segment(
    target: Target, data: Any, chart: Chart, carry: Carry, warm: Any, acceptance: Any, seed: Any
) -> Any:
    """SEGMENT steps, which adapt the step size unless the chain is `warm`."""

    def potential(position: Any) -> Any:
        values, log_jacobian = chart.sites(position)
        return potential_energy(*target.bound(data, values)) - log_jacobian

    def outputs(position: Any) -> Any:
        unconstrained, _ = chart.sites(position)
        values = constrain_fn(*target.bound(data, unconstrained), return_deterministic=True)
        return {name: values[name] for name in target.outputs}

    def step(state: Any, _: None) -> tuple[Any, Any]:
        state = sample(state)
        return state, (state.z, jnp.array([getattr(state, name) for name in STATS]))

    start, sample = hmc(potential)
    state = start(
        ParamInfo(carry.position, carry.potential, carry.gradient),
        SEGMENT,
        step_size=carry.step_size,
        adapt_mass_matrix=False,
        target_accept_prob=acceptance,
        max_tree_depth=target.depth,
        rng_key=key_from(seed),
    )
    state, (positions, stats) = jax.lax.scan(step, state._replace(i=warm * SEGMENT), length=SEGMENT)
    carry = Carry(state.z, state.potential_energy, state.z_grad, state.adapt_state.step_size)
    # Not vmap: batched LAPACK calls wait on XLA's thread pool, and two chains can deadlock it.
    return carry, stats, jax.lax.map(outputs, positions)


@lru_cache(maxsize=32)
def compiled(target: Target, structure: Any, leaves: tuple[Any, ...]) -> Any:
    """`_segment`, compiled for arguments of this structure and these shapes."""
    compile_it = partial(_compile, target, structure, leaves)
    if not target.is_ours:
        return compile_it()
    named = vars(target) | {"program": target.program.__qualname__}
    return kept(repr([named, structure, leaves]), compile_it)


@stage("compiling")
def _compile(target: Target, structure: Any, leaves: tuple[Any, ...]) -> Any:
    with _tracing_lock, numpyro.validation_enabled(False):
        lowered = jax.jit(partial(_segment, target)).lower(*jax.tree.unflatten(structure, leaves))
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}
    if jax.__version_info__ < (0, 13):  # XLA's kernel library is quick at products, slow at sums
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    if jax.__version_info__ < (0, 11):  # whose newer code generator takes twice as long
        options["xla_cpu_use_fusion_emitters"] = False
    with _importing_arviz():
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError:  # as where XLA has dropped one; they only add speed
            return lowered.compile()


@contextmanager
def _importing_arviz() -> Iterator[None]:
    """Every run is diagnosed by ArviZ, whose slow import fits in while XLA works without the GIL.

    The thread ends here, so it cannot meet a later import or fork. A failed import recurs on use.
    """
    with ThreadPoolExecutor(1) as pool:
        if "arviz_stats" not in sys.modules:
            pool.submit(imported, "arviz_stats")
        yield


def run(
    target: Target,
    data: Any,
    attempts: Sequence[Attempt],
    shape: tuple[int, int],
    seed: list[int],
    thin: int = 1,
) -> tuple[Draws, Draws]:
    """The target's outputs, and sample statistics by ArviZ's names, each (chain, draw, ...).

    The attempts are made in turn, until one does not diverge. One step in `thin` is kept, and
    counts as divergent if any since the last one was.
    """
    raise_if_forked()
    chains, draws = shape
    for chart, acceptance, depth in attempts:
        segment = _bound_segment(replace(target, depth=depth), data, chart)
        result = _chains(segment, target.size, (chains, thin * draws), seed, acceptance)
        diverging = result["stats"][..., -1].reshape(chains, draws, thin).any(axis=2)
        if not diverging.any():
            break
    result = {name: values[:, thin - 1 :: thin] for name, values in result.items()}
    potential, energy, steps, accepted, _ = np.moveaxis(result.pop("stats"), 2, 0)
    return result, {
        "lp": -potential,
        "energy": energy,
        "acceptance_rate": accepted,
        "diverging": diverging,
        "n_steps": steps.astype(int),
        "tree_depth": np.log2(steps).astype(int) + 1,
        "step_size": result.pop("step_size"),
    }


def _bound_segment(target: Target, data: Any, chart: Any) -> Callable[..., Any]:
    """The compiled `_segment`, given its first three arguments."""
    with use_cpu_float64():
        data, chart = jax.device_put((data, chart))
        carry = Carry.first(np.zeros(target.size))
        example = data, chart, carry, np.int64(0), np.float64(1), np.zeros(2, np.uint32)
        leaves, structure = jax.tree.flatten(example)
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        return partial(compiled(target, structure, shapes), data, chart)


def _chains(
    segment: Callable[..., Any],
    size: int,
    shape: tuple[int, int],
    seed: list[int],
    acceptance: float,
) -> Draws:
    """Run every chain, on as many threads as there are cores."""
    chains, draws = shape
    segments = 1 + ceil(draws / SEGMENT)
    stop = Event()

    def chain(sampling: Stage, index: int) -> Draws:
        rng = np.random.default_rng([*seed, 0, index])
        carry = Carry.first(rng.standard_normal(size))
        parts = []
        with use_cpu_float64():
            for i, key in enumerate(rng.integers(2**32, size=(segments, 2), dtype=np.uint32)):
                if stop.is_set():
                    return {}
                carry, stats, outputs = segment(carry, np.int64(i > 0), np.float64(acceptance), key)
                parts.append({k: np.asarray(x) for k, x in {"stats": stats, **outputs}.items()})
                sampling.done += 1
        warm = parts[1:]
        joined = {name: np.concatenate([part[name] for part in warm])[:draws] for name in warm[0]}
        return joined | {"step_size": np.full(draws, float(carry.step_size))}

    try:
        with _importing_arviz(), stage("sampling", chains * segments) as sampling:
            runs = shared(partial(chain, sampling), range(chains), get_cpu_count())
    except BaseException:  # as after Ctrl-C: each chain ends with its current segment
        stop.set()
        raise
    return {name: np.stack([one[name] for one in runs]) for name in runs[0]}
