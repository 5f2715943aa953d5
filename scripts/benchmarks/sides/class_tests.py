"""latentsurvey's bootstrap likelihood-ratio test, from a DataFrame to the p-value, without a warm-up."""

import pandas as pd

from benchmarks.sides import Result, timed, versions
from latentsurvey import LatentClass, compare


def bootstrap(path: str, replicates: int, seed: int) -> Result:
    frame = pd.read_csv(path)
    model = LatentClass(list(frame), classes=2)
    seconds, table = timed(lambda: compare(model, frame, classes=[2, 3], bootstrap=replicates, seed=seed))
    found = {key: float(table[key].iloc[-1]) for key in ("likelihood_ratio", "p_value")}
    return found | {"seconds": seconds, "versions": versions("torch", "pyro-ppl", "pandas")}
