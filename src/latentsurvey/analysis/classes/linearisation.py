"""The variance of estimates that rest on both the respondents and a model that was fitted to the same respondents."""

from collections.abc import Callable

import torch
from torch import Tensor

from latentsurvey.analysis.classes.study import Study
from latentsurvey.errors import InputError
from latentsurvey.inference.climb import settle
from latentsurvey.inference.density import Exact
from latentsurvey.inference.objective import Objective
from latentsurvey.kernels.derivatives import Function, gradients, pushforward
from latentsurvey.kernels.linalg import FLAT, covariance_root

# From the model's values, the rows' counts and the totals so far, to the next totals.
Update = Callable[[Tensor, Tensor, Tensor], Tensor]


@torch.enable_grad()
def jacobians(function: Callable[..., Tensor], *arguments: Tensor) -> list[Tensor]:
    """(outputs, elements) for each argument. A pass for each output suits few outputs of very many rows."""
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    found = [gradients(output, leaves) for output in function(*leaves).flatten()]
    return [torch.stack(own).flatten(1) for own in zip(*found, strict=True)]


def _through_the_model(study: Study, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """For estimates with these slopes in the values: each row's influence through the fit, and priors' variance."""
    layout, values, bayesian = study.program.layout, study.values, study.run.options.method != "mle"
    exact = Exact.at(study.run, values[None])
    marginal = settle(exact, values, bayesian)
    root = covariance_root(Objective(layout, bayesian).precision(marginal), 0.1 if bayesian else FLAT)
    changes = pushforward(layout.values, layout.free(values), root.T)
    moves = slopes @ changes.T
    scores = exact.likelihood.derivatives(layout, values, values.dtype).scores(study.survey.rows)
    influence = torch.cat([moves @ changes @ chunk.shared for chunk in scores], 1)
    # Curvature that the answers do not supply is a prior's, and resampling them would not show it.
    from_data, axes = torch.linalg.eigh(changes @ marginal.shared.information.top @ changes.T)
    return influence, (moves @ axes).square() @ (1 - from_data).clamp(0, 1)


def linearised(study: Study, update: Update, totals: Tensor, report: Function) -> tuple[Tensor, Tensor]:
    """`report(totals)` and its variance, where `totals` are a fixed point of `update`.

    Each row's influence has a direct part and one by way of the error rates. They are added before they are squared,
    since treating the two as independent would count the same sampling error twice.
    """
    if study.program.layout.effects:
        raise InputError(
            "These intervals cannot allow for `random_effects`. Fit without them, and give the interviewers as the "
            "`psu` of a design."
        )
    in_values, in_counts, in_totals = jacobians(update, study.values, study.survey.rows.counts, totals)
    identity = torch.eye(len(in_totals), dtype=totals.dtype, device=totals.device)
    chain = jacobians(report, totals)[0].nan_to_num(0, 0, 0) @ torch.linalg.pinv(identity - in_totals)
    indirect, from_priors = _through_the_model(study, chain @ in_values)
    estimate = report(totals)
    variance = study.survey.variance(chain @ in_counts + indirect) + from_priors
    return estimate, variance.view_as(estimate).where(estimate.isfinite(), torch.nan)
