"""Plausible values, and linear models of them with sampling and imputation variance combined."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from latentsurvey.analysis.traits.posteriors import posteriors
from latentsurvey.analysis.traits.respondents import Respondents
from latentsurvey.data.rows import CPU, Rows
from latentsurvey.errors import InputError
from latentsurvey.inference.run import Outcome
from latentsurvey.inference.sandwich import multiplier
from latentsurvey.program.covariates import Covariates, Groups
from latentsurvey.structure.traits.program import TraitProgram

_CHUNK = 2**14
# The sets of values that are drawn in one pass, and so are in memory together.
_SETS = 10


def parameter_draws(outcome: Outcome, count: int, least: int, generator: torch.Generator) -> Tensor:
    draws = outcome.joint_draws
    if not isinstance(count, int | np.integer) or not least <= count <= len(draws):
        raise InputError(f"`draws` must be a whole number from {least} to {len(draws):,}, not {count!r}.")
    return draws[torch.randperm(len(draws), generator=generator)[:count]]


def _drawn(program: TraitProgram, outcome: Outcome, rows: Rows, count: int, least: int, seed: int) -> Iterator[Tensor]:
    """Sets of values (traits, rows), each under its own draw of the parameters."""
    generator = torch.Generator().manual_seed(seed)
    for draws in parameter_draws(outcome, count, least, generator).split(_SETS):
        # Small pieces that were kept until the end would pin the large arrays between them in memory.
        sets = rows.counts.new_empty(len(draws), len(program.traits), len(rows))
        filled = [0] * len(draws)
        for at, own in zip(itertools.cycle(range(len(draws))), posteriors(program, draws, rows)):
            sets[at, :, filled[at] : filled[at] + len(own.rows)] = own.draw(generator).to(CPU)
            filled[at] += len(own.rows)
        yield from sets


def plausible_values(
    program: TraitProgram, outcome: Outcome, respondents: Respondents, count: int, seed: int
) -> pd.DataFrame:
    people = respondents.one_by_one()
    drawn = torch.stack(list(_drawn(program, outcome, people.rows, count, 1, seed)), 1)
    return people.table(drawn.flatten(0, 1), (f"{trait}[{at + 1}]" for trait in program.traits for at in range(count)))


def _require_modelled(program: TraitProgram, terms: Sequence[str]) -> None:
    common, distribution = program.context.common, program.distribution
    compared = distribution is not None and distribution.means.numel() and common.separate != set(common.items)
    if common.groups in terms and not compared:
        raise InputError(
            f"The groups of {common.groups!r} share no item's parameters, so their traits have no common scale."
        )
    known = [set(term.split(":")) for term in (*common.covariates, *filter(None, [common.groups]))]
    for term in (term for term in terms if set(term.split(":")) not in known):
        raise InputError(
            f"{term!r} is not among the model's `groups` or `covariates`, so plausible values would shrink its effect "
            f"towards zero. Fit again with covariates = {[*common.covariates, term]}."
        )


def _least_squares(people: Respondents, design: Callable[[Rows], Tensor], inverse: Tensor, traits: Tensor) -> Tensor:
    """(2, traits × columns): the coefficients for one set of values, and their linearised sampling variances."""
    chunks = list(zip(people.rows.chunks(_CHUNK), traits.split(_CHUNK, 1), strict=True))
    coefficients = torch.stack([(own * rows.counts) @ design(rows).T for rows, own in chunks]).sum(0) @ inverse

    def influence(_: Rows) -> Iterator[Tensor]:
        for rows, own in chunks:
            columns = design(rows)
            yield ((own - coefficients @ columns)[:, None] * (inverse @ columns)).flatten(0, 1)

    return torch.stack([coefficients.flatten(), people.variance(influence, coefficients.numel()).diagonal()])


def _combined(
    program: TraitProgram,
    outcome: Outcome,
    respondents: Respondents,
    design: Callable[[Rows], Tensor],
    names: "pd.Index[str]",
    count: int,
    seed: int,
) -> pd.DataFrame:
    """Rubin's rules, with Barnard and Rubin's degrees of freedom."""
    people, complete = respondents.one_by_one(), respondents.design.df
    squares = torch.stack([((x := design(rows)) * rows.counts) @ x.T for rows in people.rows.chunks(_CHUNK)]).sum(0)
    # A group with nobody in it has no estimate, and leaves the others' as they are.
    empty = squares.diagonal() == 0
    squares = squares + empty.diag()
    sizes = squares.diagonal().sqrt()
    if torch.linalg.matrix_rank(squares / sizes / sizes[:, None], rtol=1e-10) < len(squares):
        raise InputError("The terms are collinear among these respondents. Leave one out.")
    inverse, sets = torch.linalg.inv(squares), _drawn(program, outcome, people.rows, count, 2, seed)
    found = torch.stack([_least_squares(people, design, inverse, own) for own in sets], 1)
    estimates, variances = found.masked_fill(empty.repeat(len(program.traits)), torch.nan).numpy()
    estimate, sampling, imputation = estimates.mean(0), variances.mean(0), (1 + 1 / count) * estimates.var(0, ddof=1)
    sd, share = np.sqrt(sampling + imputation), imputation / (sampling + imputation)
    df = 1 / (share**2 / (count - 1) + (complete + 3) / ((complete + 1) * complete * np.maximum(1 - share, 1e-9)))
    margin = multiplier(df) * sd
    columns = {"estimate": estimate, "sd": sd, "lower": estimate - margin, "upper": estimate + margin, "df": df}
    index = pd.MultiIndex.from_product([program.traits, names], names=["trait", names.name])
    table = pd.DataFrame(columns | {"sampling_sd": sampling**0.5, "imputation_sd": imputation**0.5}, index)
    return table if len(program.traits) > 1 else table.droplevel(0)


def group_means(
    program: TraitProgram, outcome: Outcome, respondents: Respondents, by: str, count: int, seed: int
) -> pd.DataFrame:
    _require_modelled(program, [by])
    if by not in (factor.name for factor in program.coding.factors):
        raise InputError(f"{by!r} is no column of categories. Use `regression`, or fit with categorical = [{by!r}].")
    groups = Groups(program.coding, by)

    def design(rows: Rows) -> Tensor:
        return (groups.of(rows) == torch.arange(len(groups))[:, None]).double()

    return _combined(program, outcome, respondents, design, pd.Index(map(str, groups.labels), name=by), count, seed)


def regression(
    program: TraitProgram, outcome: Outcome, respondents: Respondents, terms: Sequence[str], count: int, seed: int
) -> pd.DataFrame:
    _require_modelled(program, terms)
    covariates = Covariates(program.coding, terms, Covariates.tally(program.coding, terms, respondents.fitted()), CPU)
    sds = respondents.counts.new_tensor(covariates.sds)[:, None]

    def design(rows: Rows) -> Tensor:
        ones = torch.ones_like(rows.counts)[None]
        return torch.cat([ones, covariates.design(rows) * sds]) if terms else ones

    names = pd.Index(["(mean)", *covariates.labels], name="term")
    return _combined(program, outcome, respondents, design, names, count, seed)
