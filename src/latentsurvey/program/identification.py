"""Whether the answers can tell the parameters apart, from the rank of the Jacobian at generic values."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.errors import InputError
from latentsurvey.kernels.derivatives import pushforward
from latentsurvey.program.information import Derivatives
from latentsurvey.program.program import Program

# The check costs the cube of the number of parameters.
MAX_CHECKED = 1000


def _questionnaires(rows: Rows) -> Rows:
    """One row for each combination of group and answered items."""
    asked = Rows(rows.codes.clamp_max(0), rows.values * 0, rows.factors, rows.counts)
    return asked.to(torch.device("cpu")).collapsed().to(rows.counts.device)


def _shrink(unknown: Tensor, scores: Tensor) -> Tensor:
    """The orthonormal directions, among the columns of `unknown`, that leave every row's probability unchanged."""
    _, sizes, axes = torch.linalg.svd(torch.linalg.qr(scores.T @ unknown, mode="r").R)
    return unknown @ axes[sizes < 1e-10 * scores.norm()].T


def require_identified(program: Program, rows: Rows) -> None:
    """Refuse a model in which some change of the parameters changes the probability of no set of answers."""
    layout, device = program.layout, rows.counts.device
    if layout.shared.free_size > MAX_CHECKED:
        return
    generator = torch.Generator().manual_seed(0)
    values = program.generic_values(generator)
    likelihood = program.likelihood(values[None], rows[:1])
    derivatives = Derivatives(likelihood, layout, values, torch.float64)
    # An effect_sd bears on no single row. The number of levels identifies it.
    shared = layout.shared
    keep = torch.cat([torch.full((site.free_size,), site.name != "effect_sd") for site in shared.sites])
    directions = torch.eye(shared.free_size, dtype=values.dtype)[keep].to(device)
    jacobian = pushforward(shared.values, shared.free(values[: len(shared)]), directions)

    unknown = torch.eye(len(jacobian), dtype=values.dtype, device=device)
    size = 2 * len(jacobian) + 64
    pool = rows[torch.randint(len(rows), (size,), generator=generator).to(device)]
    for attempt in itertools.count():
        drawn = likelihood.simulate(values, pool, generator)
        drawn = replace(drawn, codes=drawn.codes.where(pool.codes >= 0, -1), values=drawn.values + 0 * pool.values)
        drawn = program.nonresponse.extend(program.nonresponse.strip(drawn))
        scores = jacobian @ torch.cat([chunk.shared for chunk in derivatives.scores(drawn)], 1)
        before, unknown = unknown.shape[1], _shrink(unknown, scores)
        if not unknown.shape[1]:
            return
        if not attempt:
            # A random handful of rows nearly always settles it, but may have missed a rare group or item.
            pool = _questionnaires(rows)
            pool = pool[torch.arange(max(16 * size, len(pool)), device=device) % len(pool)]
        elif unknown.shape[1] == before:
            break
    moved = (jacobian.T @ unknown).norm(dim=1) > 1e-6
    names = [str(name) for name, involved in zip(layout.names, moved.tolist(), strict=False) if involved]
    listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
    raise InputError(
        f"The model is not identified: the answers determine only "
        f"{layout.shared.free_size - unknown.shape[1]} of its "
        f"{layout.shared.free_size} parameters. This involves {listed}. {program.ways_to_identify}"
    )
