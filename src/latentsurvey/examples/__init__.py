"""The bundled examples. Their answers are simulated from published parameter values: none is survey data.

Each has a config, ``NAME.toml``, which says where the values come from; the values, ``NAME_parameters.csv``; and
the answers, ``NAME_simulated.csv``.
"""

from pathlib import Path

import pandas as pd

from latentsurvey.errors import InputError

FOLDER = Path(__file__).parent

EXAMPLES = {
    "sophistication": "Political sophistication: 19 knowledge items and a rating, simulated from Jackman's estimates",
    "marijuana": "Marijuana use: three indicators in three survey years, simulated from Biemer's error rates",
}


def example(name: str) -> pd.DataFrame:
    """A bundled, simulated data set.

    Parameters
    ----------
    name
        ``"sophistication"``: 2,148 respondents, with the right-or-wrong items `Q1` to `Q19`, the rating `Q20` and
        the `interviewer` who gave it. ``"marijuana"``: the `count` of each pattern of answers to `A`, `B` and `C`
        among 20,000 respondents a `year`.

    Examples
    --------
    >>> import latentsurvey as ls
    >>> ls.example("sophistication").shape
    (2148, 21)
    """
    if not isinstance(name, str) or name not in EXAMPLES:
        raise InputError(f"There is no example {name!r}. The examples are {', '.join(EXAMPLES)}.")
    return pd.read_csv(FOLDER / f"{name}_simulated.csv")
