"""The amortized guide: one network gives every respondent's factor from their answers."""

import torch
from torch import Tensor, nn

from latentsurvey.data.rows import Rows
from latentsurvey.guides.factors import Factor
from latentsurvey.kernels.linalg import normal

HIDDEN = 32


class Encoder(nn.Module):
    """A linear map of the answers, which is nearly the whole truth, beside one hidden layer for the rest.

    A missing answer has no features, so it adds nothing. An answer with a random effect also enters times
    that effect, so that the network can allow for a lenient interviewer.
    """

    def __init__(self, factor: Factor, generator: torch.Generator) -> None:
        super().__init__()
        self.factor = factor
        likelihood = factor.likelihood
        width = likelihood.width + sum(2 * term.items * term.knots for term in likelihood.direct)
        like = likelihood.states.float()
        self.linear = nn.Parameter(like.new_zeros(factor.size, width))
        self.hidden = nn.Parameter(normal((HIDDEN, width), generator, like))
        self.output = nn.Parameter(like.new_zeros(factor.size, HIDDEN))

    def forward(self, values: Tensor, rows: Rows) -> Tensor:
        """The factors' parameters, given the current estimate `values`."""
        likelihood = self.factor.likelihood
        inputs = [likelihood.features(rows, self.linear.dtype)]
        for term in likelihood.direct:
            features = self.linear.new_empty(term.items, term.knots, len(rows))
            term.write_features(rows, features)
            shifted = features * term.offsets(values.detach().to(features.dtype), rows)[:, None]
            inputs += [features.flatten(0, 1), shifted.flatten(0, 1)]
        features = torch.cat(inputs)
        # Scaling here and not in the initial weights lets one learning rate suit every layer.
        hidden = nn.functional.silu(self.hidden @ features / len(features) ** 0.5)
        return self.factor.from_evidence(self.linear @ features + self.output @ hidden / HIDDEN**0.5)
