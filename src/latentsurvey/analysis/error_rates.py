"""How often each indicator misclassifies."""

from typing import Any

import pandas as pd

from latentsurvey.errors import InputError
from latentsurvey.program.names import Name
from latentsurvey.program.program import Program
from latentsurvey.structure.classes import ClassProgram


def error_rates(program: Program, summary: pd.DataFrame) -> pd.DataFrame:
    if not isinstance(program, ClassProgram) or program.meanings is None:
        raise InputError(
            "Error rates need a latent class model whose classes stand for answers, such as classes = ['No', 'Yes']."
        )
    numbers = summary[["estimate", "lower", "upper"]].to_dict("index")

    def interval(column: str, name: Name) -> dict[str, Any]:
        found = numbers[str(name)]
        return {
            column: found["estimate"],
            f"{column}_lower": found["lower"],
            f"{column}_upper": found["upper"],
        }

    records = []
    answers = program.tally["answers"]
    observed = (answers / answers.sum(-1, keepdim=True)).tolist()
    binary = len(program.classes) == 2
    for j, item in enumerate(program.nonresponse.observed.items):
        for g, group in enumerate(program.groups):
            part = g if program.separate else 0
            for k in [1] if binary else range(len(program.classes)):
                record: dict[str, Any] = {"item": item.name, "group": group, "class": program.classes[k]}
                if binary:
                    for rate in ("false_positive", "false_negative"):
                        record |= interval(rate, Name.of(rate, item=item.name, group=program.parts[part]))
                else:
                    for c, answer in enumerate(item.labels):
                        record[f"answer[{answer}]"] = numbers[str(program.response(part, j, c, k))]["estimate"]
                record["observed_prevalence"] = observed[g][j][program.meanings[j][k]]
                records.append(record | interval("true_prevalence", program.prevalence(program.classes[k], group)))
    unused = ["class"] * binary + ["group"] * (not program.coding.factors)
    table = pd.DataFrame(records).drop(columns=unused)
    return table.set_index([key for key in ("item", "group", "class") if key not in unused])
