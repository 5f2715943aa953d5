"""An expansion as a function of the shared values alone, with random effects integrated out by Laplace's method.

Guides, Newton steps and standard errors then have the same small dimension however many interviewers there
are, and the funnel between effects and their SD, which no Gaussian fits, is gone.
"""

import torch
from torch import Tensor

from latentsurvey.inference.density import Exact, Quadratic
from latentsurvey.inference.run import Run
from latentsurvey.kernels.arrow import Arrow, block_times, by_block
from latentsurvey.kernels.linalg import covariance_root, normal

# Work, as `Likelihood.cost` counts it, that one gradient of the log-determinant may take.
_BUDGET = 2e9


class Marginal:
    """The case without random effects, in which there is nothing to integrate.

    Attributes
    ----------
    shared : the expansion in the shared values, at the centre's effect_sd.
    unclaimed : the Newton decrement of the effects at the centre.
    """

    def __init__(self, expansion: Quadratic) -> None:
        self.expansion = self.shared = expansion
        self.levels, self.unclaimed = 0, 0.0

    @staticmethod
    def of(run: Run, expansion: Quadratic) -> "Marginal":
        return Laplace(run, expansion) if run.program.layout.effects else Marginal(expansion)

    def __call__(self, shared: Tensor) -> Tensor:
        return self.shared(shared)

    def complete(self, shared: Tensor, noise: Tensor | None = None) -> Tensor:
        """All values: the effects at their mode given `shared`, or drawn with the standard normal `noise`."""
        return shared

    def penalty(self, values: Tensor) -> Tensor | float:
        """What the log-likelihood needs added, up to a constant, for its peak in the effects to be the marginal."""
        return 0.0

    def absorb(self, slopes: Tensor) -> Tensor:
        """The change in the marginal's gradient that comes from changes `slopes` in the likelihood's."""
        return slopes


class Laplace(Marginal):
    """The effects are Gaussian given the shared values.

    A change of effect_sd from its value at the centre is applied to each effect's own marginal. That is exact
    where no respondent has two effects, and right to first order otherwise.

    Under sampling weights each level's integral is taken with its rows' weights scaled to its effective sample
    size, and is then raised to the power `weights` that undoes the scaling. This is multilevel pseudo-likelihood
    with every respondent's overall weight unchanged.

    Attributes
    ----------
    left : the share of each effect's prior variance that the data leave.
    """

    def __init__(self, run: Run, expansion: Quadratic) -> None:
        super().__init__(expansion)
        self._layout, effects = run.program.layout.shared, run.program.layout.effects
        assert effects is not None
        self._effects, self.levels = effects, effects.free_size
        information, first = expansion.information, len(self._layout)
        centre, current = expansion.centre.tensor_split([first])
        self.weights = torch.ones_like(current)
        if run.sampling:
            self.weights = torch.cat([run.sampling.sample.level_weights[f] for f in effects.factors]).to(current)
        self._sd = self.sd(centre)
        root, self.left, log_det = self._factorise(information, 1.0)
        self._covariance, self._root = root @ root.mT, by_block(self.weights.sqrt(), len(root))[..., None] * root
        self._regression = block_times(self._covariance, information.cross)

        pull = expansion.slope[first:] - self.weights * current / self._sd**2
        step = block_times(self._covariance, pull)
        self._mode, self.unclaimed = current + step, float(pull @ step)
        value = expansion.value + (pull @ step - self.weights @ (current / self._sd) ** 2 - log_det) / 2
        schur = Arrow(information.corner - self._regression @ information.cross.T, information.blocks[:0])
        self.shared = Quadratic(centre, value, expansion.slope[:first] - information.cross @ step, schur)

    def _factorise(self, information: Arrow, widening: float) -> tuple[Tensor, Tensor, Tensor]:
        """Under priors so much wider: roots of the effects' covariance, the variance left, and the log-determinant."""
        sets = len(information.blocks)
        scale = by_block(widening * self._sd / self.weights.sqrt(), sets)
        precision = scale[:, :, None] * information.blocks * scale[:, None, :]
        precision.diagonal(dim1=1, dim2=2).add_(1)
        root = covariance_root(precision, floor=0.1)
        log_dets = -2 * (root.flatten().log() if root.shape[-1] == 1 else root.slogdet().logabsdet)
        left = root.square().sum(2).T.flatten().clamp_max(1)
        return scale[:, :, None] * root, left, log_dets @ by_block(self.weights, sets).mean(1)

    def sd(self, values: Tensor) -> Tensor:
        """Each effect's prior SD."""
        return self._effects.spread(values)

    def _given(self, shared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The effects' mode under the centre's prior, and the factors by which prior and posterior precision grow."""
        ratio = (self._sd / self.sd(shared)) ** 2
        return self._mode - (shared - self.shared.centre) @ self._regression, ratio, 1 - self.left + self.left * ratio

    def __call__(self, shared: Tensor) -> Tensor:
        mode, ratio, growth = self._given(shared)
        change = (ratio / growth).log() - (mode / self._sd) ** 2 * (ratio - 1) / growth
        return self.shared(shared) + change @ self.weights / 2

    def complete(self, shared: Tensor, noise: Tensor | None = None) -> Tensor:
        mode, _, growth = self._given(shared)
        effects = mode / growth
        if noise is not None:
            effects = effects + block_times(self._root, noise) / growth.sqrt()
        return torch.cat([shared, effects], -1)

    def variance(self, shared: Tensor) -> Tensor:
        """Each effect's, given the shared values."""
        return self.left * self._sd**2 / self._given(shared)[2]

    def log_volume(self, values: Tensor) -> Tensor:
        """For each effect, the log of its posterior SD over its prior SD, at the effect_sd in `values`."""
        return -((1 / self.left - 1) * (self.sd(values) / self._sd) ** 2).log1p() / 2

    def penalty(self, values: Tensor) -> Tensor | float:
        return (self.log_volume(values) - (values[..., len(self._layout) :] / self.sd(values)) ** 2 / 2) @ self.weights

    def reweighting(self, values: Tensor) -> Tensor:
        """What the joint density of all values needs added for its marginal to be the weighted one."""
        return (self.log_volume(values) - (values[..., len(self._layout) :] / self.sd(values)) ** 2 / 2) @ (
            self.weights - 1
        )

    def absorb(self, slopes: Tensor) -> Tensor:
        shared, effects = slopes.tensor_split([len(self._layout)], -1)
        absorbed = shared - effects @ self._regression.T
        pulls = 2 * self.weights * self._mode / self._sd**3 * block_times(self._covariance, effects)
        absorbed.index_add_(-1, self._effects.owners, pulls)
        return absorbed

    def tilt(self, exact: Exact) -> Tensor:
        """The slope of the log-determinant through the information, which the expansion holds fixed.

        That is a third derivative of the log-likelihood, summed over the effects' covariance. Second differences
        of the gradient along a root of that covariance give it, for all blocks at once.
        """
        centre, (sets, size, _) = self.expansion.centre, self._root.shape
        pairs = max(1, int(_BUDGET / exact.cost / 2))
        mix = torch.eye(size).to(centre)
        if size > pairs:
            mix = normal((pairs, size), torch.Generator().manual_seed(0), centre).sign() / pairs**0.5
        width = 0.05 if exact.rows.dtype == torch.float64 else 0.5
        moves = width * block_times(self._root, mix.repeat_interleave(sets, 1))
        moves = torch.nn.functional.pad(moves, (len(self._layout), 0))
        _, slopes = exact.total(centre + torch.cat([moves, -moves]))
        return self.absorb((slopes - self.expansion.slope).sum(0) / (2 * width**2))

    def between_levels(self, concentration: Tensor) -> tuple[Tensor, Tensor]:
        """Split the marginal's gradient into a total over rows and the part from which levels were drawn.

        `concentration` is the sum of the squared shares that PSUs have in each effect's level. Fitting an effect
        takes that much of the variance out of its PSUs' totals, and it is put back here.

        Returns
        -------
        regression : (shared, effects). A row's term is its score, less this times its score in the effects.
        variance : (shared, shared), of the other part under the model.
        """
        spread = (self.weights / self._sd) ** 2 * (1 + concentration * self.left)
        variance = (self._regression * spread) @ self._regression.T
        of_sd = 2 * (self.weights * (1 - self.left) / self._sd) ** 2
        variance.diagonal().index_add_(0, self._effects.owners, of_sd)
        return self._regression, variance
