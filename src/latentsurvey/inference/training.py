"""Training the amortized and mean-field guides with Adam on mini-batches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from latentsurvey.guides.amortized import Encoder
from latentsurvey.guides.factors import factor_for
from latentsurvey.guides.mean_field import FactorTable
from latentsurvey.guides.trainable import TrainableGaussian
from latentsurvey.inference.run import Run, Step
from latentsurvey.kernels.linalg import normal

FIRST_RATE = 0.08
_WINDOW, _MAX_WINDOWS = 40, 200


class _Adam:
    """`torch.optim.Adam` in brief, because building that one costs a second and a half of imports."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters, self.steps = parameters, 0
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]

    @torch.no_grad()
    def ascend(self, gradients: Sequence[Tensor], rate: float) -> None:
        self.steps += 1
        rate *= math.sqrt(1 - 0.98**self.steps) / (1 - 0.8**self.steps)
        for parameter, gradient, (first, second) in zip(self.parameters, gradients, self.moments, strict=True):
            first.lerp_(gradient, 0.2)
            second.lerp_(gradient.square(), 0.02)
            parameter.addcdiv_(first, second.sqrt().add_(1e-8), value=rate)


@dataclass(frozen=True)
class Trained:
    gaussian: TrainableGaussian
    encoder: Encoder | None
    elbo: float
    converged: bool


class _Trainer:
    def __init__(self, run: Run, start: Tensor) -> None:
        self.run, self.layout, rows = run, run.program.layout, run.rows
        self.factor = factor_for(run.program.likelihood(start[None], rows))
        amortized = run.options.guide == "amortized"
        self.gaussian = TrainableGaussian(self.layout.free(start), min(0.3, 2 * rows.total**-0.5), amortized)
        self.local = Encoder(self.factor, run.generator) if amortized else FactorTable(self.factor, rows)
        self.encoder_weights = list(self.local.parameters()) if isinstance(self.local, Encoder) else []
        size = run.options.batch_size or min(max(512, len(rows) // _WINDOW), 8192)
        self.per_epoch = math.ceil(len(rows) / size)
        self.batch_size = math.ceil(len(rows) / self.per_epoch)
        # More draws are free while a step's fixed costs dominate.
        self.pairs = int(min(max(1, 2e4 / (self.batch_size * len(run.program.coding.items))), 16))
        self.batches = self._batches()

    def _batches(self) -> Iterator[Tensor]:
        while True:
            order = torch.randperm(len(self.run.rows), generator=self.run.generator)
            yield from order.to(self.run.rows.counts.device).tensor_split(self.per_epoch)

    def _elbo(self, index: Tensor) -> Tensor:
        rows = self.run.rows[index]
        noise = normal((self.pairs, len(self.gaussian.mean)), self.run.generator, self.gaussian.mean)
        # Mirrored draws on one batch cancel the batch's noise from the gradient of the scales.
        noise = torch.cat([noise, -noise])
        values, log_det = self.layout.constrain(self.gaussian(noise))
        if isinstance(self.local, Encoder):
            parameters = self.local(values.mean(0), rows)
        else:
            parameters = self.local.visit(values.float(), rows, index)
        answers = self.factor.elbo(values.float(), rows, parameters).double() @ rows.counts
        return (
            self.per_epoch * answers + self.layout.log_prior(values) + log_det - self.gaussian.log_prob(noise)
        ).mean()

    def window(self, adam: _Adam, rate: float, steps: int) -> tuple[float, list[Tensor]]:
        """Take some steps. Returns the mean ELBO and the mean of each parameter over them."""
        elbo, sums = self.gaussian.mean.new_zeros(()), [torch.zeros_like(p) for p in adam.parameters]
        for index in itertools.islice(self.batches, steps):
            with torch.enable_grad():
                estimate = self._elbo(index)
            adam.ascend(torch.autograd.grad(estimate, adam.parameters), rate)
            elbo += estimate.detach()
            for total, parameter in zip(sums, adam.parameters, strict=True):
                total += parameter.detach()
        values = self.layout.values(self.gaussian.mean.detach())
        rows = steps * self.batch_size * 2 * self.pairs
        self.run.record(
            Step("training", float(elbo) / steps / self.run.rows.total, rate, self.batch_size, rows, values)
        )
        return float(elbo) / steps, [total / steps for total in sums]


def train(run: Run, start: Tensor) -> Trained:
    """Lower the rate whenever the ELBO stops rising, and stop when the averaged guide has stopped moving."""
    trainer = _Trainer(run, start)
    if trainer.encoder_weights:
        # An encoder that knew nothing would pull the parameters away from their start.
        trainer.window(_Adam(trainer.encoder_weights), 2 * FIRST_RATE, _WINDOW)
    adam = _Adam([*trainer.gaussian.parameters(), *trainer.encoder_weights])
    # Whole epochs, so that windows differ by the guide and not by their rows.
    steps = trainer.per_epoch * math.ceil(_WINDOW / trainer.per_epoch)
    # Refinement needs only a start in the right basin.
    final_rate, tolerance = (FIRST_RATE / 2, 3.0) if run.options.refine else (FIRST_RATE / 6, 0.2)
    rate, converged = FIRST_RATE, False
    elbo, averages = trainer.window(adam, rate, steps)
    for _ in range(_MAX_WINDOWS):
        earlier_elbo, earlier = elbo, averages
        elbo, averages = trainer.window(adam, rate, steps)
        moved = (averages[0] - earlier[0]) / averages[1].exp()
        rescaled = averages[1] - earlier[1]
        if (
            rate <= final_rate
            and moved.square().mean() < tolerance**2
            and rescaled.square().mean() < (tolerance / 2) ** 2
        ):
            converged = True
            break
        if elbo < earlier_elbo + 0.02 * len(moved):
            rate /= 2
    for parameter, average in zip(adam.parameters, averages, strict=True):
        parameter.detach().copy_(average)
    return Trained(trainer.gaussian, trainer.local if isinstance(trainer.local, Encoder) else None, elbo, converged)
