"""The term of items that depend on a trait and on random effects through a linear predictor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from latentsurvey.data.rows import Rows
from latentsurvey.items.base import Family
from latentsurvey.program.terms import Term


@dataclass(frozen=True)
class RandomEffect:
    """A row of `Rows.factors`, and for each item the positions of its SD and of its first level's effect."""

    factor: int
    sd: Tensor
    first: Tensor


@dataclass(frozen=True, eq=False)
class PredictorTerm(Term):
    """Items of one family with the same random effects.

    Attributes
    ----------
    columns : (items,) rows of `Rows.codes` or `Rows.values`.
    own : (1 + own parameters, items) positions of the discrimination and the family's parameters.
    strangers : whether some rows have no known level, so that their effects must be integrated out.
    """

    family: Family
    columns: Tensor
    own: Tensor
    knot_answers: Tensor
    random_effects: Sequence[RandomEffect]
    strangers: bool = False

    @property
    def items(self) -> int:
        return len(self.columns)

    @property
    def knots(self) -> int:
        return len(self.knot_answers)

    @property
    def effects(self) -> int:
        return len(self.random_effects)

    def _store(self, rows: Rows) -> Tensor:
        return rows.values if self.family.scale == "continuous" else rows.codes

    def positions(self, rows: Rows | None) -> list[Tensor]:
        positions = list(self.own[:, None, :, None])
        if rows is not None:
            positions += [effect.sd[None, :, None] for effect in self.random_effects if self.strangers]
            positions += [e.first[None, :, None] + rows.factors[e.factor].clamp_min(0) for e in self.random_effects]
        return positions

    def _offset(self, parameters: Sequence[Tensor], rows: Rows) -> tuple[Tensor, Tensor | None]:
        """The sum of the known effects, and the variance of the sum of the unknown ones."""
        effects = parameters[-self.effects :]
        if not self.strangers:
            return sum(effects[1:], effects[0]), None
        known = [rows.factors[effect.factor] >= 0 for effect in self.random_effects]
        sds = parameters[len(self.own) : -self.effects]
        offset = torch.stack([effect * seen for effect, seen in zip(effects, known, strict=True)])
        variance = torch.stack([sd**2 * ~seen for sd, seen in zip(sds, known, strict=True)])
        return offset.sum(0), variance.sum(0)

    def offsets(self, values: Tensor, rows: Rows) -> Tensor:
        return self._offset(self.gather(values, rows), rows)[0][0]

    def log_prob(self, parameters: Sequence[Tensor], states: Tensor, rows: Rows | None) -> Tensor:
        slope, *own = parameters[: len(self.own)]
        signal = slope * states
        if rows is None:
            return self.family.log_prob(own, signal, 0.0, self.knot_answers.to(slope.dtype))
        stored = self._store(rows).index_select(0, self.columns)
        answered = ~stored.isnan() if stored.is_floating_point() else stored >= 0
        answers = stored.where(answered, 0).to(slope.dtype)
        offset, variance = self._offset(parameters, rows) if self.effects else (slope.new_zeros(()), None)
        if variance is None:
            log_prob = self.family.log_prob(own, signal, offset, answers)
        else:
            log_prob = self.family.log_prob_spread(own, signal, offset, variance, answers)
        return log_prob * answered.to(slope.dtype)

    def write_features(self, rows: Rows, out: Tensor) -> None:
        self.family.write_features(self._store(rows).index_select(0, self.columns), out)

    def write_answers(self, values: Tensor, states: Tensor, out: Rows, generator: torch.Generator | None) -> None:
        parameters = self.gather(values, out)
        slope, *own = parameters[: len(self.own)]
        uniform = torch.rand((2, 1, self.items, len(out)), generator=generator, dtype=values.dtype).to(values.device)
        predictor = slope * states
        if self.effects:
            offset, variance = self._offset(parameters, out)
            predictor = predictor + offset
            if variance is not None:
                predictor = predictor + variance.sqrt() * torch.special.ndtri(uniform[1])
        store = self._store(out)
        store[self.columns] = self.family.draw(own, predictor, uniform[0])[0].to(store.dtype)
