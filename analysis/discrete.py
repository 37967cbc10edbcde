"""The finding for a binary or count response, which no available noise model describes."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr

MIN_ROWS = 10
MAX_SMALLEST_COUNT = 10  # integers that all exceed this are treated as rounded measurements
MIN_NEGATIVE_PROBABILITY = 0.01  # the mean predictive probability of a negative count
NO_REMEDY = "plumbfit has no such likelihood, so no remedy exists in noise="


def describe_binary_response(name: str, response: np.ndarray) -> str:
    """Return a finding if the column `name` has exactly two values, or else an empty string."""
    low, high = response.min(), response.max()
    if len(response) < MIN_ROWS or low == high or not np.isin(response, (low, high)).all():
        return ""
    return (
        f"the response {name} is binary ({low:g} or {high:g}), so Gaussian noise misstates its "
        f"variance and predicts impossible values; it needs logistic regression, and {NO_REMEDY}"
    )


def describe_count_response(
    name: str, response: np.ndarray, fitted: np.ndarray, has_misfit: bool
) -> str:
    """Return a finding if the column `name` holds small counts that the model describes badly.

    That is so if the residuals' variance or shape `has_misfit`, or if the counts reach 0 or 1 and a
    normal distribution about the values `fitted` gives negative counts a material probability.
    """
    smallest = response.min()
    is_near_zero = 0 <= smallest <= min(MAX_SMALLEST_COUNT, max(response.std(), 1))
    if len(response) < MIN_ROWS or not is_near_zero or (response % 1).any():
        return ""
    negative_probability = ndtr((-0.5 - fitted) / (np.std(response - fitted) or 1)).mean()
    if not has_misfit and (smallest > 1 or negative_probability < MIN_NEGATIVE_PROBABILITY):
        return ""
    return (
        f"the response {name} looks like a count (integers from {smallest:.0f} to "
        f"{response.max():.0f}), which Gaussian noise describes badly; a count needs Poisson or "
        f"negative binomial regression, and {NO_REMEDY}"
    )
