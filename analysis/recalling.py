"""The fitted rows beside columns that the model never read, such as a time or a site."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from plumbfit.analysis.problem import Problem
from plumbfit.design.screening import refuse_rows
from plumbfit.design.weight_column import open_weighted_source
from plumbfit.tables.source import in_memory


def fitted_rows(problem: Problem, further: tuple[str, ...], data: Any, as_labels: bool) -> Any:
    """The fitted rows in memory, with some further columns of the table that they came from."""
    design = problem.design
    problem = problem.holding(data)
    absent = [name for name in further if name not in problem.fitted_source().names]
    if absent and data is None:
        data = problem.table.data
        if data is None:
            raise ValueError(f"the model does not hold {absent[0]!r}; pass the rows again as data=")
        try:  # the table may have been sorted since, so the model's own columns are read again
            problem = problem.holding(data)
        except ValueError:
            raise ValueError("the data have changed since the model was made") from None
    [batch] = in_memory(problem.source).batches()
    rows, counted = design.complete(batch)
    if not absent:
        return rows
    names, labels = [*batch.columns, *absent], absent if as_labels else ()
    source = open_weighted_source(data, design.weights or design.se, names, labels=labels)
    [whole] = in_memory(source).batches()
    if len(whole) != len(batch):
        raise ValueError(f"some rows hold {absent[0]} and nothing that the model reads; drop them")
    others = whole.select(absent).take(counted)
    for name, missing in others.absent.items():
        refuse_rows(missing, others.index, f"column {name!r} is missing (NaN)")
    dtypes = {**rows.dtypes, **{name: others.get_dtype(name) for name in absent}}
    return replace(rows, columns=rows.columns | others.columns, dtypes=dtypes)
