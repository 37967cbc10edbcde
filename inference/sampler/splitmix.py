"""Random keys for NUTS, from SplitMix64 (Steele, Lea and Flood, 2014).

XLA writes a generator out afresh wherever NUTS draws, some sixteen times. With JAX's own, that is
half of the kernel's compilation. This one is a few operations: the k-th number from a key is a
hash of key + k · GAMMA. Splitting takes those numbers as new keys.
"""

from __future__ import annotations

from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend.random import define_prng_impl

GAMMA = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio
# Stafford's thirteenth mixer: a shift and a multiplier for each round.
ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)


def key_from(seed: Any) -> Any:
    """A key of JAX's, from two 32-bit words. It needs 64-bit types to be enabled."""
    return jax.random.wrap_key_data(seed, impl=_GENERATOR)


def _numbers(words: Any, shape: tuple[int, ...]) -> Any:
    steps = np.arange(1, prod(shape) + 1, dtype=np.uint64) * GAMMA
    x = jax.lax.bitcast_convert_type(words, np.uint64) + steps.reshape(shape)
    for shift, multiplier in ROUNDS:
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return x


def _split(words: Any, shape: tuple[int, ...]) -> Any:
    return jax.lax.bitcast_convert_type(_numbers(words, shape), np.uint32)


def _bits(words: Any, width: int, shape: tuple[int, ...]) -> Any:
    return _numbers(words, shape).astype(f"uint{width}")


# NUTS neither seeds nor folds.
_GENERATOR = define_prng_impl(
    key_shape=(2,), seed=None, split=_split, random_bits=_bits, fold_in=None, name="splitmix"
)
