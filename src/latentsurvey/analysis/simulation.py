"""Simulated answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from latentsurvey.data.coding import Coding, apply, decode
from latentsurvey.data.options import DataOptions
from latentsurvey.data.rows import Rows
from latentsurvey.data.source import load
from latentsurvey.errors import InputError
from latentsurvey.program.program import Program


def factor_frame(respondents: Any, names: Sequence[str]) -> pd.DataFrame:
    """The groups and levels of the rows in a frame or file."""
    return load(respondents, DataOptions(), lambda header: list(names) or header[:1])


def _factors(coding: Coding, respondents: Any, generator: torch.Generator) -> Tensor:
    if not isinstance(respondents, int | np.integer):
        frame = factor_frame(respondents, [factor.name for factor in coding.factors])
        return torch.from_numpy(apply(Coding(items=[], factors=coding.factors), frame, DataOptions()).factors)
    if respondents < 1:
        raise InputError(f"The number of respondents must be positive, not {respondents}.")
    factors = torch.empty(len(coding.factors), int(respondents), dtype=torch.int32)
    for levels, factor in zip(factors, coding.factors, strict=True):
        levels.copy_(torch.randperm(int(respondents), generator=generator) % len(factor.labels))
    return factors


@torch.no_grad()
def simulate(program: Program, values: Tensor, respondents: Any, generator: torch.Generator) -> pd.DataFrame:
    """`respondents` is a number, to be spread evenly over groups and levels, or data that gives each row's."""
    coding, observed = program.coding, program.nonresponse.observed
    factors = _factors(coding, respondents, generator)
    size, continuous = factors.shape[1], sum(item.scale == "continuous" for item in coding.items)
    codes = torch.empty(len(coding.items) - continuous, size, dtype=torch.int8)
    rows = Rows(
        codes,
        torch.empty(continuous, size, dtype=torch.float64),
        factors,
        torch.ones(size, dtype=torch.float64),
    )
    program.require_factors(rows)
    likelihood = program.scoring_likelihood(values[None], rows)
    drawn = Rows.joined(likelihood.simulate(values, chunk.to(values.device), generator) for chunk in rows.chunks(2**16))
    return as_frame(observed, program.nonresponse.hide(drawn))


def as_frame(coding: Coding, rows: Rows) -> pd.DataFrame:
    return decode(coding, *(tensor.numpy(force=True) for tensor in (rows.codes, rows.values, rows.factors)))
