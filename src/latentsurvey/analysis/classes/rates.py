"""Finding an indicator's parameters by the names that a user gives."""

from latentsurvey.data.columns import select
from latentsurvey.errors import InputError
from latentsurvey.structure.classes.program import ClassProgram


def error_names(program: ClassProgram) -> list[str]:
    """For each true class, what it is called when its members give another answer."""
    if not program.meanings:
        raise InputError("Error rates need classes that stand for answers, such as classes = ['No', 'Yes'].")
    if len(program.classes) == 2:
        return ["false_positive", "false_negative"]
    return [f"misclassified[{name}]" for name in program.classes]


def indicator_place(program: ClassProgram, item: str) -> int:
    """The place among the items of one whose answers stand for the classes."""
    error_names(program)
    places = {program.coding.items[place].name: place for place in program.meanings}
    return places[select([item], list(places))[0]]
