"""Find labels that are two spellings of one category, such as "control" and "CONTROL"."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

_MIN_WORD_LETTERS = 4  # Shorter codes, such as alleles and units, often depend on letter case.
_MIN_COUNT_RATIO = 5  # A short code is a typing error if its other spelling is this much commoner.
_MAX_MISTYPED_CODES = 2  # If more codes differ only in case, case is part of the coding scheme.
_GENOTYPE = re.compile(r"(([a-z])\2\W?)+")  # aa, aabb or aa/bb, after case folding


def find_spelling_variants(
    labels: Iterable[str], counts: Mapping[str, int] | None = None
) -> tuple[str, str] | None:
    """Return two of the distinct `labels` that name one category, or None.

    They differ only in white space, or they are one word in another letter case, in full-width
    letters or with a final period.
    Given each label's row count in `counts`, a rare spelling of a short code qualifies too, and
    the rarer label is returned first.
    """
    spellings: dict[str, list[str]] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", _collapse_spaces(label)).casefold().removesuffix(".")
        spellings.setdefault(key, []).append(label)
    collisions = {
        key: variants
        for key, variants in sorted(item for item in spellings.items() if len(item[1]) > 1)
        if len({unicodedata.normalize("NFC", label) for label in variants}) > 1
    }
    for key, variants in collisions.items():
        variants.sort(key=lambda label: (counts[label] if counts else 0, label))
        by_spacing: dict[str, str] = {}
        for label in variants:
            if (other := by_spacing.setdefault(_collapse_spaces(label), label)) != label:
                return other, label
        if _GENOTYPE.fullmatch(key):
            continue
        rarest, commonest = variants[0], variants[-1]
        if sum(map(str.isalpha, key)) >= _MIN_WORD_LETTERS and all(map(_has_word_case, variants)):
            return rarest, commonest
        is_rare = counts and _MIN_COUNT_RATIO * counts[rarest] <= counts[commonest]
        if is_rare and len(collisions) <= _MAX_MISTYPED_CODES:
            return rarest, commonest
    return None


def _collapse_spaces(label: str) -> str:
    return " ".join(label.split())


def _has_word_case(label: str) -> bool:
    """Return whether `label` is cased as prose is, unlike a case-sensitive id such as "aXbQ"."""
    return all(word.isupper() or word[1:] == word[1:].lower() for word in re.split(r"\W", label))
