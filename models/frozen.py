"""A map from ξ to the weights that needs no factorisation: the one at the peak of θ, rescaled.

The weights u = Γ⁻¹ c fall into a few sets, in each of which the prior sds move together. Each set
is drawn given those before it, with those after it integrated out. Turned to the axes of what the
rows then say of it, its weights are independent, and stay so as its own sd and σ move. Only the
effect of the other sds is missed, which costs the sampler some speed and none of its truth.
"""

from __future__ import annotations

from typing import NamedTuple

from plumbfit.models.arguments import Array

TINY = 1e-150  # keeps the ratio of two zero sds at one, and its slope finite


class Frozen(NamedTuple):
    """What the rows say of each set at the peak, on its own axes. It serves NumPy and JAX alike."""

    sds: Array  # (P,) the lengths of Γ's columns there
    sigma: Array
    axes: Array  # (P, P)
    information: Array  # (P,) the precision, less the prior's
    pull: Array  # (P,) the precision times the mean, if the sets before it are zero
    coupling: Array  # (P, P) what those sets take from the pull
    turns: Array  # an entry for each set after the first

    def colour(self, sds: Array, sigma: Array, xi: Array) -> tuple[Array, Array]:
        """u at another θ, and the precision (P,) by which each ξ was scaled."""
        ratio = (sds + TINY) / (self.sds + TINY)
        gain = ratio * (self.sigma / sigma) ** 2
        precision = 1 + gain * ratio * self.information
        alone = gain * self.pull / precision + xi * precision**-0.5
        u = alone
        for _ in range(len(self.turns)):  # each pass settles one more set
            u = alone - gain / precision * (self.coupling @ (ratio * u))
        return self.axes @ u, precision
