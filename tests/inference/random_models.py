"""Seeded random crossings of terms, group structures, noise models and column types."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd

# Each choice maps to its relative frequency.
FIRST_TERMS = {
    "x": 4,
    "0 + x": 1,
    "x * arm": 3,
    "poly(x, 3)": 1,
    "powers(time, 3)": 1,
    "gaussian(x, 7)": 1,
    "fourier(time, 2, period=7)": 1,
    "spline(x, 8)": 3,
    "spline(time, 12)": 2,
    "spline(x, 10, by=arm)": 2,
    "spline(time, 16, by=arm)": 2,
    "spline(x, 6, by=z)": 1,
    "spline(x)": 0.5,
    "spline(x, z, 4)": 0.5,
    "gp(x, kernel='rbf')": 1,
    "gp(time, kernel='rbf', by=arm)": 0.5,
    "gp(x)": 0.5,
}
FURTHER_TERMS = ["z", "C(time)", "site", "arm:site", "ridge(u + v)", "ard(u + v)", "offset(base)"]
GROUP_TERMS = {
    "": 4,
    "(1 | id)": 3,
    "(x | id)": 2,
    "(time + z || id)": 1,
    "(1 | block/id)": 3,
    "(x | block) + (1 | block:id)": 1,
    "(1 | arm/block/id)": 1,
    "(1 | id) + (1 | rater)": 2,
    "(1 | id) + (1 | time)": 1,
    "(z | id) + (x | rater)": 1,
    "(1 | block) + (1 | rater)": 1,
    "(spline(x, 5) | block)": 0.5,
    "(1 | row)": 0.5,
}
NOISES = {
    "": 4,
    "sd(arm)": 3,
    "sd(arm + site)": 2,
    "sd(z)": 1,
    "sd(spline(x))": 0.5,
    "ar(time | id)": 2,
    "ar(time | id, 2)": 1,
    "ar(moment | id)": 1,
    "ar(row)": 1,
    "ar(time | id) + sd(arm)": 2,
    "ar(moment | id) + sd(z)": 1,
    "unstructured(time | id)": 2,
}
TYPED_NOISES = {"": 2, "sd(arm)": 1, "sd(C(typed))": 1, "ar(time | id)": 1}
# For each type: the values of a column with three levels, and the terms in which it may stand.
CATEGORY_TERMS = ["typed", "typed * u", "(1 | typed)"]
COLUMN_TYPES = {
    "integer category": (pd.Categorical([10, 30, 20]), CATEGORY_TERMS),
    "ordered category": (
        pd.Categorical(["low", "high", "mid"], ["low", "mid", "high"], ordered=True),
        CATEGORY_TERMS,
    ),
    "zoned time": (
        pd.date_range("2024-03-30", periods=3, tz="Europe/Berlin"),
        ["C(typed)", 'I(typed >= "2024-03-31")', "(1 | typed)"],
    ),
    "decimal": (np.array([Decimal(10**17 + k) for k in range(3)]), ["C(typed)", "(1 | typed)"]),
    "float32": (np.float32([0.1, 0.2, 0.3]), ["I(typed > 0.2)", "C(typed)", "(1 | typed)"]),
    "bool": (np.array([False, True, False]), ["typed", "typed * u"]),
    "text": (np.array(["north", "7", "a×b"]), CATEGORY_TERMS),
}


@dataclass(frozen=True)
class Case:
    """The arguments of one model."""

    formula: str
    noise: str | None
    weights: str | None
    data: pd.DataFrame
    column_type: str | None  # of the column `typed`, if the formula reads it

    def __repr__(self):
        return (
            f"{self.formula!r}, noise={self.noise!r}, weights={self.weights!r}, "
            f"{len(self.data)} rows, column type {self.column_type}"
        )


def choose_weighted(rng, frequencies):
    probabilities = np.array(list(frequencies.values())) / sum(frequencies.values())
    return str(rng.choice(list(frequencies), p=probabilities))


def generate_data(rng, min_subject_count):
    """Return a panel that is balanced, unbalanced, or rich in subjects of one row."""
    subject_count, visit_count = rng.integers(min_subject_count, 25), rng.integers(3, 7)
    subject, time = np.indices((subject_count, visit_count)).reshape(2, -1)
    retention = rng.choice([[1, 1], [0.75, 0.75], [0.95, 0]])[(subject % 3 == 2).astype(int)]
    is_kept = (rng.random(len(time)) < retention) | (time == subject % visit_count)
    subject, time = subject[is_kept], time[is_kept]
    n = len(time)
    block, rater = subject // rng.integers(2, 4), rng.integers(rng.integers(2, 9), size=n)
    arm = np.where(rng.random() < 0.7, subject, rng.permutation(n)) % rng.integers(2, 4)
    x = [rng.random(n), rng.lognormal(size=n), time + 0.01 * rng.random(n)][rng.integers(3)]
    z, u, v, base = rng.normal(size=(4, n))
    if rng.random() < 0.3:
        z = rng.normal(size=subject_count)[subject]
    y = np.sin(3 * x / x.std()) + 0.5 * z + 0.3 * u + base + arm
    for codes in (subject, block, rater):
        y += rng.choice([0, 0.5, 3]) * rng.normal(size=codes.max() + 1)[codes]
    y += rng.choice([0.1, 1]) * rng.normal(size=n)
    unit = 10.0 ** rng.integers(-4, 5)
    columns = {
        "y": unit * (y + rng.choice([0, 100])),
        "base": unit * base,
        "x": (x + rng.choice([0, 0, 2000])) * 10.0 ** rng.integers(-2, 3),
        "z": z,
        "u": u,
        "v": u + rng.choice([1, 1e-3]) * v,
        "arm": np.array(["a", "b", "c"])[arm],
        "site": np.array(["north", "south"])[rng.permutation(n) % 2],
        "id": subject,
        "block": block,
        "rater": rater,
        "time": time,
        "moment": time + 0.9 * rng.random(n),
        "row": np.arange(n),
        "precision": rng.lognormal(size=n),
    }
    return pd.DataFrame(columns).iloc[rng.permutation(n)]


def generate_case(seed):
    """Return the case of `seed`. The first of each hundred also read one of the COLUMN_TYPES."""
    rng = np.random.default_rng([seed, 2025])
    has_typed_column = seed % 100 < len(COLUMN_TYPES)
    data = generate_data(rng, 16 if has_typed_column else 4)
    further = rng.choice(FURTHER_TERMS, rng.integers(3), replace=False).tolist()
    if "ridge(u + v)" in further and "ard(u + v)" in further:
        further.pop()
    terms = [choose_weighted(rng, FIRST_TERMS), *further, choose_weighted(rng, GROUP_TERMS)]
    column_type = None
    if has_typed_column:
        column_type = list(COLUMN_TYPES)[seed % 100]
        values, typed_terms = COLUMN_TYPES[column_type]
        codes = rng.permutation(len(data)) % 3
        data["typed"] = values[codes]
        data["y"] += data.y.std() * np.array([0, 1, -1])[codes]
        # Validation fits the model again in each fold, so its other terms are few.
        terms = [rng.choice(["x", "spline(time, 5)"]), rng.choice(typed_terms)]
        terms.append(rng.choice(["", "(1 | id)"]))
    formula = "y ~ " + " + ".join(term for term in terms if term)
    weights = "precision" if rng.random() < 0.3 else None
    noise = choose_weighted(rng, TYPED_NOISES if has_typed_column else NOISES)
    return Case(formula, noise or None, weights, data, column_type)
