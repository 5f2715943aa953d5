"""Latent classes, measured by nominal items, in one or several groups."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from latentsurvey.data.coding import Coding, label
from latentsurvey.data.labels import Label
from latentsurvey.data.rows import Data, Rows
from latentsurvey.errors import InputError
from latentsurvey.items.probabilities import PrevalenceTerm, ResponseTerm, group_of
from latentsurvey.kernels.assignment import best_permutations
from latentsurvey.kernels.linalg import normal
from latentsurvey.program.layout import Layout, require_room
from latentsurvey.program.likelihood import Likelihood
from latentsurvey.program.names import Name
from latentsurvey.program.nonresponse import Nonresponse
from latentsurvey.program.priors import Priors
from latentsurvey.program.program import Program, Quantity, Tally
from latentsurvey.program.sites import Parameter, Simplexes
from latentsurvey.structure.class_search import search


def group_labels(coding: Coding) -> Sequence[str | None]:
    return coding.factors[0].labels if coding.factors else [None]


def tally(coding: Coding, data: Data | None) -> Tally:
    """The respondents in each group, and their answers as (groups, items, categories)."""
    groups, width = len(group_labels(coding)), 1 + max(len(item.labels) for item in coding.items)
    require_room(groups, "`groups` must name a column with few distinct values.")
    if data is None:
        return {"answers": torch.ones(groups, len(coding.items), width - 1), "respondents": torch.ones(groups)}
    require_groups(coding, data)

    def count(rows: Rows) -> Tensor:
        start = group_of(rows) * width + 1
        return torch.stack([(start + codes).bincount(rows.counts, groups * width).double() for codes in rows.codes])

    answers = data.sum(count).cpu().unflatten(1, (groups, width)).transpose(0, 1)
    return {"answers": answers[..., 1:].contiguous(), "respondents": answers[:, 0].sum(1)}


def require_connected(coding: Coding, tally: Tally) -> None:
    """Refuse groups that are said to share their measurement but have no item to share it through."""
    asked = tally["answers"].sum(-1) > 0
    reached = torch.arange(len(asked)) == asked.any(1).int().argmax()
    while not (wider := asked[:, asked[reached].any(0)].any(1)).equal(reached):
        reached = wider
    if (apart := asked.any(1) & ~reached).any():
        labels = group_labels(coding)
        raise InputError(
            f"The design is not connected: no item links group {labels[reached.tolist().index(True)]} to group "
            f"{labels[apart.tolist().index(True)]}, so their classes cannot be matched. Add a common item, or set "
            "measurement = 'separate'."
        )


def require_groups(coding: Coding, data: Data) -> None:
    for totals in data.level_totals:
        if totals[0]:
            raise InputError(
                f"{totals[0]:,.0f} respondents have no {coding.factors[0].name!r}, or one that the fit has not "
                "seen. Drop them, or give them a group."
            )


class ClassProgram(Program):
    """A *part* is a set of groups that share their measurement: all of them, or each by itself.

    Attributes
    ----------
    classes : the labels of the classes.
    meanings : for named classes, (items, classes): the category of each item that a class stands for.
    """

    ways_to_identify = (
        "Add an indicator, ask for fewer classes, or use `groups` that differ in prevalence and share their "
        "measurement. A prior would only hide the problem."
    )

    def __init__(
        self,
        nonresponse: Nonresponse,
        classes: int | Sequence[Label],
        separate: bool,
        priors: Priors,
        item_priors: Mapping[str, Priors],
        tally: Tally,
        device: torch.device,
    ) -> None:
        self.nonresponse, self.tally, self.separate, coding = nonresponse, tally, separate, nonresponse.coding
        self.groups = group_labels(coding)
        self.parts = self.groups if separate else [None]
        self.meanings = None if isinstance(classes, int) else self._meanings(classes)
        self._class_values = pd.Index(range(1, classes + 1) if isinstance(classes, int) else classes)
        self.classes = [label(k) for k in self._class_values]
        answers = tally["answers"].sum(-1)
        self._asked = (answers if separate else answers.sum(0, keepdim=True)) > 0
        blocks: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for part, item in self._asked.nonzero().tolist():
            blocks[len(coding.items[item].labels)].append((part, item))
        size = len(self.classes) * (
            len(self.groups) + sum((length - 1) * len(units) for length, units in blocks.items())
        )
        require_room(size - len(self.groups), "Use fewer classes, items, categories or groups.")

        names = [self.prevalence(k, group) for group in self.groups for k in self.classes]
        shares = [Parameter(name, priors.prevalence_concentration or 1.0) for name in names]
        sites = [Simplexes("prevalence", shares, len(self.classes), device)]
        for length, units in blocks.items():
            responses = [
                Parameter(name, item_priors[coding.items[item].name].over(priors).response_concentration or 0.5)
                for part, item in units
                for name in self._responses(part, item)
            ]
            sites.append(Simplexes("response" if len(blocks) == 1 else f"response_{length}", responses, length, device))
        self.layout = Layout(sites)

        self._places = self.layout.split(torch.arange(len(self.layout.names), device=device))
        self._shares = self._places["prevalence"].view(len(self.groups), len(self.classes)).T
        terms = []
        for site, units in zip(sites[1:], blocks.values(), strict=True):
            parts, items = torch.tensor(units, device=device).T.contiguous()
            places = self._places[site.name].view(len(units), len(self.classes), -1).transpose(0, 1).contiguous()
            terms.append(ResponseTerm(places, items, parts if separate else None))
        self._responses_terms = terms
        zeros = torch.zeros(len(self.classes), dtype=torch.float64, device=device)
        states = torch.arange(len(zeros)).to(zeros)
        self._likelihood = Likelihood([PrevalenceTerm(self._shares[:, None]), *terms], states, zeros, False, zeros[:0])
        self._declare_quantities()

    def _meanings(self, classes: Sequence[Label]) -> list[list[int]]:
        meanings = [[item.position(name) for name in classes] for item in self.nonresponse.observed.items]
        for item, places in zip(self.nonresponse.observed.items, meanings, strict=True):
            if None in places or len(set(places)) < len(places):
                raise InputError(
                    f"The classes {list(classes)} must each be an answer to {item.name!r}, whose answers are "
                    f"{item.labels}. Recode the item, list its `categories`, or give `classes` as a number."
                )
        return [[place for place in places if place is not None] for places in meanings]

    @staticmethod
    def prevalence(class_: str, group: str | None) -> Name:
        return Name.of("prevalence", class_=class_, group=group)

    def response(self, part: int, item: int, category: int, k: int) -> Name:
        coded = self.coding.items[item]
        return Name.of(
            "response",
            item=coded.name,
            category=coded.labels[category],
            class_=self.classes[k],
            group=self.parts[part],
        )

    def _responses(self, part: int, item: int) -> list[Name]:
        categories = range(len(self.coding.items[item].labels))
        return [self.response(part, item, category, k) for k in range(len(self.classes)) for category in categories]

    def error_rates(self) -> dict[Name, Name]:
        """With two named classes, each error rate and the response probability that it is."""
        if self.meanings is None or len(self.classes) != 2:
            return {}
        return {
            Name.of(quantity, item=item.name, group=group): self.response(part, j, self.meanings[j][1 - truth], truth)
            for truth, quantity in enumerate(["false_positive", "false_negative"])
            for part, group in enumerate(self.parts)
            for j, item in enumerate(self.nonresponse.observed.items)
        }

    def _declare_quantities(self) -> None:
        units = itertools.product(range(len(self.parts)), range(len(self.coding.items)))
        sources = {name: name for name in self.layout.sites[0].names} | self.error_rates()
        sources |= {name: name for unit in units for name in self._responses(*unit)}
        present = set(self.layout.names)
        # A group may have no respondent to fit: outside a domain, say.
        unseen = {
            self.prevalence(k, self.groups[g])
            for g in (self.tally["respondents"] == 0).nonzero()[:, 0]
            for k in self.classes
        }
        self.quantities = [
            Quantity(name, "probability", s in present and s not in unseen) for name, s in sources.items()
        ]
        self._reported = self.layout.positions(s if s in present else self.layout.names[0] for s in sources.values())

    def _part_places(self, part: int) -> Tensor:
        """(classes, values): where each class's values in a part lie, prevalences first."""
        blocks = [t.places if t.groups is None else t.places[:, t.groups == part] for t in self._responses_terms]
        shares = self._shares[:, part, None] if self.separate else self._shares
        return torch.cat([shares, *(block.flatten(1) for block in blocks)], 1)

    def _sizes(self, part: int, values: Tensor) -> Tensor:
        """The respondents in each class of a part."""
        sizes = values[self._shares] * self.tally["respondents"].to(values)
        return sizes[:, part] if self.separate else sizes.sum(1)

    def require_factors(self, rows: Rows) -> None:
        require_groups(self.coding, rows)

    def likelihood(self, values: Tensor, rows: Data, coarsest: Likelihood | None = None) -> Likelihood:
        return self._likelihood

    def scoring_likelihood(self, values: Tensor, rows: Data) -> Likelihood:
        return self._likelihood

    def starts(self, rows: Rows, count: int | None, generator: torch.Generator) -> Tensor:
        if not self.separate:
            return search(self.layout, self._likelihood, rows, count, generator)
        # Each group is a problem of its own, and one start would seldom be the best in all of them.
        found = []
        for part in range(len(self.parts)):
            own = rows[(group_of(rows) == part).nonzero()[:, 0]]
            # A group may have no rows here, in a domain or a sample. Any start will do for it.
            found.append(search(self.layout, self._likelihood, own if len(own) else rows[:1], count, generator))
        starts = found[0][:1].repeat(max(map(len, found)), 1)
        for part, candidates in enumerate(found):
            places = self._part_places(part).flatten()
            starts[:, places] = candidates[0, places]
            starts[: len(candidates), places] = candidates[:, places]
        return starts

    def generic_values(self, generator: torch.Generator) -> Tensor:
        return self.layout.values(normal((self.layout.free_size,), generator, self.layout.unit))

    def _agreement(self, part: int, draws: Tensor) -> Tensor:
        """(draws, labels, classes): how often a class gives the answer that a label stands for."""
        assert self.meanings is not None
        classes = range(len(self.classes))
        items = self._asked[part, : self.measures].nonzero()[:, 0].tolist()
        names = (self.response(part, j, self.meanings[j][c], k) for j in items for c in classes for k in classes)
        return draws[:, self.layout.positions(names)].view(len(draws), len(items), len(classes), len(classes)).sum(1)

    def align(self, draws: Tensor, reference: Tensor) -> Tensor:
        aligned = draws.clone()
        for part in range(len(self.parts)):
            places = self._part_places(part)
            if self.meanings is None:
                order = best_permutations(-(torch.cdist(reference[None, places], draws[:, places]) ** 2))
            else:
                order = best_permutations(self._agreement(part, draws))
            aligned[:, places.flatten()] = draws.gather(1, places[order].flatten(1))
            if self.meanings is None:
                by_size = self._sizes(part, aligned.mean(0)).argsort(descending=True, stable=True)
                aligned[:, places] = aligned[:, places[by_size]]
        return aligned

    def report(self, values: Tensor) -> Tensor:
        return values[..., self._reported]

    def describe_states(self, posterior: Tensor, states: Tensor) -> dict[str, np.ndarray]:
        probabilities = posterior.numpy(force=True)
        columns = {f"probability[{k}]": column for k, column in zip(self.classes, probabilities, strict=True)}
        return columns | {"class": self._class_values.to_numpy()[probabilities.argmax(0)]}

    def notes(self, values: Tensor) -> list[str]:
        chosen = self.tally["answers"].sum(0).tolist()
        notes = [
            f"Nobody gave the answer {answer!r} to {item.name}."
            for item, totals in zip(self.coding.items, chosen, strict=True)
            for answer, total in zip(item.labels, totals, strict=False)
            if not total
        ]
        for part, group in enumerate(self.parts):
            where = "" if group is None else f" in group {group}"
            sizes = self._sizes(part, values)
            profiles = values[self._part_places(part)[:, 1 if self.separate else len(self.groups) :]]
            for k, name in enumerate(self.classes):
                if sizes[k] < 5:
                    notes.append(f"Class {name}{where} is nearly empty: it holds {sizes[k]:.1f} respondents.")
                for other in range(k):
                    if (profiles[k] - profiles[other]).abs().max() < 0.1:
                        notes.append(
                            f"Classes {self.classes[other]} and {name}{where} are duplicates: they answer alike."
                        )
        return notes
