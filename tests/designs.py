"""Complex samples, and design-based variances in NumPy that share no code with the library."""

import numpy as np
import pandas as pd
import surveys
from scipy import special

import latentsurvey as ls

QUIZ = ls.ItemResponse(ls.Binary("Q1..Q5"))
CLASSES = ls.LatentClass("A..D", classes=2)
FULL = {"weights": "w", "strata": "stratum", "psu": "psu"}


def with_design(frame, strata=6, psus=4, seed=0):
    """Weights that depend on the first item, and PSUs of unequal size that gather similar answers."""
    rng = np.random.default_rng([seed, 3])
    likeness = frame.iloc[:, :3].sum(axis=1) + rng.normal(0, 2.5, len(frame))
    place = (likeness.rank(pct=True).to_numpy() ** 1.3 * psus).astype(int).clip(max=psus - 1)
    weights = rng.uniform(1, 4, len(frame)) * (1 + 0.5 * frame.iloc[:, 0].fillna(0).to_numpy(float))
    return frame.assign(w=weights, stratum=rng.integers(strata, size=len(frame)), psu=place)


def quiz_sample(n=1200, seed=0, **shape):
    return with_design(surveys.with_gaps(surveys.trait_survey(surveys.QUIZ, n, seed), 0.03), seed=seed, **shape)


def quiz_log_prob(point, frame):
    return special.logsumexp(surveys.trait_log_joint(dict(zip(surveys.QUIZ, point, strict=True)), frame), 1)


def class_names(items="ABCD"):
    """The free parameters of two classes: every probability but the first of its set."""
    sets = [(item, c) for item in items for c in range(1, len(surveys.RESPONSES[item][0]))]
    return ["prevalence[2]", *(f"response[{item},{c},{k}]" for item, c in sets for k in (1, 2))]


def class_log_prob(point, frame):
    joint, rest = np.tile([1 - point[0], point[0]], (len(frame), 1)), point[1:].reshape(-1, 2)
    for item, table in zip("ABCD", np.split(rest, [1, 2, 3]), strict=True):
        joint = joint * np.vstack([1 - table.sum(0), table])[frame[item].to_numpy(int)]
    return np.log(joint.sum(1))


def jacobian(function, point, step=1e-5):
    return np.stack([function(point + d) - function(point - d) for d in step * np.eye(len(point))], -1) / (2 * step)


def linearised(log_prob, point, frame, weights):
    """Each row's score, and the inverse of the weighted information."""
    patterns = frame.drop(columns=["w", "stratum", "psu"]).filter(regex=r"^(Q\d|[A-D])$")
    pattern = patterns.groupby(list(patterns), dropna=False, sort=False).ngroup().to_numpy()
    distinct, totals = patterns.drop_duplicates(), np.bincount(pattern, weights)
    information = -surveys.hessian(lambda x: totals @ log_prob(x, distinct), point, step=1e-4)
    return jacobian(lambda x: log_prob(x, distinct), point)[pattern], np.linalg.inv(information)


def total_variance(terms, strata, psus, fractions=None, lonely=None):
    """The covariance matrix of the sum of `terms` (rows, quantities), stratum by stratum."""
    totals = pd.DataFrame(terms).groupby([np.asarray(strata), np.asarray(psus)]).sum()
    parts, alone = [], 0
    for stratum, units in totals.groupby(level=0):
        size, keep, values = len(units), 1 - (fractions or {}).get(stratum, 0), units.to_numpy()
        if size > 1:
            parts.append(keep * size * np.cov(values.T))
        elif lonely == "adjust":
            centred = values - totals.to_numpy().mean(0)
            parts.append(keep * centred.T @ centred)
        else:
            alone += 1
    return sum(parts) * ((len(parts) + alone) / len(parts) if lonely == "average" else 1)


def sandwich(fit, frame, weights, strata, psus, **rules):
    """Standard errors of the free parameters of either model. It checks that the estimate is the weighted peak."""
    names, log_prob = (list(surveys.QUIZ), quiz_log_prob) if "Q1" in frame else (class_names(), class_log_prob)
    weights = np.asarray(weights, float)
    scores, bread = linearised(log_prob, fit.summary().loc[names, "estimate"].to_numpy(), frame, weights)
    variance = bread @ total_variance(scores * weights[:, None], strata, psus, **rules) @ bread
    sd = pd.Series(np.sqrt(np.diag(variance)), index=names)
    assert (np.abs(bread @ (weights @ scores)) < 0.01 * sd).all()
    return sd


def assert_sds(fit, expected, rtol=2e-3):
    np.testing.assert_allclose(fit.summary().loc[expected.index, "sd"], expected, rtol=rtol)
