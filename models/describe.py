"""A model's priors in words."""

from __future__ import annotations

from dataclasses import replace

from plumbfit.models.blocks import LOCAL, local_scales
from plumbfit.models.spec import Spec
from plumbfit.models.words import Line, Words

WIDEST_NAME = 32  # a longer name does not push the other lines out


def priors(spec: Spec, shift: float) -> str:
    """A line for each prior. `shift` is what the design took from the target."""
    words = Words(spec.names, spec.hypers, spec.scale, spec.written, spec.working, shift)
    lines = [line for block in spec.blocks for line in block.lines(words)]
    lines += [line for varying in spec.varying for line in varying.lines(words)]
    lines += [("the noise", remark) for remark in spec.noise.remarks()]
    lines += _hyperparameters(spec)
    width = min(max((len(name) for name, _ in lines), default=0), WIDEST_NAME)
    return "\n".join(f"{name:<{width}}  {prior}" for name, prior in lines)


def _hyperparameters(spec: Spec) -> list[Line]:
    """A line for each, but that the partial correlations of one LKJ are printed as that LKJ."""
    lines = {i: (spec.hypers[i].name, str(spec.hypers[i].prior)) for i in spec.shown}
    for i in spec.shown:
        hyper = spec.hypers[i]
        if hyper.prior.family == "fixed" and not hyper.is_scale:  # θ may hold a partial correlation
            [value] = spec.report(spec.start[None])[hyper.name]
            lines[i] = hyper.name, str(replace(hyper.prior, parameters=(value,)))
    if local := [i for i in local_scales(spec.blocks) if spec.hypers[i].prior == LOCAL]:
        lines = {i: line for i, line in lines.items() if i not in local[1:]}
        lines[local[0]] = "each local()", lines[local[0]][1]
    for varying in spec.covariances:
        for part in varying.correlated:
            if all(spec.hypers[i].prior.family == "LKJ" for i in part.hypers):
                last = spec.hypers[part.hypers[-1]].prior
                whole = replace(last, parameters=(len(part.columns), *last.parameters))
                for i in part.hypers[1:]:
                    del lines[i]
                lines[part.hypers[0]] = varying.whole_name(part), str(whole)
    return list(lines.values())
