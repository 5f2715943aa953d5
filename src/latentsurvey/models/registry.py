"""From plain data, in a config or a saved fit, back to models and fits."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from latentsurvey.analysis.summary import NUMBERS
from latentsurvey.data.coding import Coding
from latentsurvey.data.options import DataOptions
from latentsurvey.errors import InputError
from latentsurvey.inference.options import FitOptions, choose_device
from latentsurvey.inference.run import Outcome
from latentsurvey.models.base import Model
from latentsurvey.models.item_response import ItemResponse
from latentsurvey.models.latent_class import LatentClass
from latentsurvey.results import storage
from latentsurvey.results.fit import Fit
from latentsurvey.settings import suggestion

KINDS: dict[str, type[Model]] = {"item-response": ItemResponse, "latent-class": LatentClass}


def model_from(table: Mapping[str, Any]) -> Model:
    kind = table.get("kind")
    if not isinstance(kind, str) or kind not in KINDS:
        raise InputError(f"`kind` must be one of {', '.join(KINDS)}, not {kind!r}.{suggestion(str(kind), KINDS)}")
    return KINDS[kind](**table)


def load(folder: str | os.PathLike[str], device: str = "cpu") -> Fit:
    """Open a fit that `Fit.save` or the command line wrote, on any device."""
    header, tensors = storage.read(Path(folder).expanduser())
    where = choose_device(FitOptions(device=device).device, 0)

    def under(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    model = model_from(header["model"])
    program = model.program(Coding(**header["coding"]), under("tally."), where)
    # Values are stored by name and in the user's units, so that no release depends on another's layout.
    stored = {name: place for place, name in enumerate(header["parameters"])}
    order = [stored[str(name)] for name in program.layout.names]
    values = {
        key: program.layout.from_units(tensors[key][..., order].to(where))
        for key in ("estimate", "draws")
        if key in tensors
    }
    outcome = Outcome(
        values["estimate"],
        header["metrics"]["log_likelihood"],
        values.get("draws"),
        encoder=under("encoder."),
    )
    names = pd.DataFrame(header["summary"])
    summary = pd.concat([pd.DataFrame(tensors["summary"].numpy(), columns=NUMBERS), names], axis=1).set_index(
        "parameter"
    )
    options, history = FitOptions(**header["fit"]), pd.DataFrame(header["history"])
    return Fit(
        model,
        options,
        DataOptions(**header["data"]),
        header["metrics"],
        header["notes"],
        history,
        program,
        outcome,
        summary,
    )
