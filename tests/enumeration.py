"""Enumeration and a sampler in NumPy, as independent references for class and path models."""

import itertools

import numpy as np
import pandas as pd
from scipy import special

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(61)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def grid(**levels):
    return pd.DataFrame(itertools.product(*levels.values()), columns=list(levels))


def binary_cells(items):
    return grid(**dict.fromkeys(items, (0, 1)))


def bernoulli(answers, chance):
    return np.where(answers, chance, 1 - chance)


def sample(cells, probabilities, n, seed=0):
    rows = np.random.default_rng(seed).choice(len(cells), n, p=np.asarray(probabilities) / np.sum(probabilities))
    return cells.iloc[rows].reset_index(drop=True)


def compatible(table, cells):
    """(rows, cells): the complete cells that each row, with its missing answers, could be."""
    columns = [name for name in cells if name in table]
    seen = table[columns].to_numpy(float)[:, None]
    return ((seen == cells[columns].to_numpy(float)) | np.isnan(seen)).all(2)


def table_likelihood(table, cells):
    """A function from the cells' probabilities (..., cells) to the log-likelihood of a table of counts."""
    could_be, counts = compatible(table, cells).T.astype(float), table["count"].to_numpy()
    return lambda probabilities: np.log(np.asarray(probabilities) @ could_be) @ counts


def independent(cells, prevalence, positive, negative):
    """(cells,) from each column's false-positive and false-negative rate."""
    answers = cells.to_numpy()
    given = [bernoulli(answers, yes).prod(1) for yes in (np.array(positive), 1 - np.array(negative))]
    return (1 - prevalence) * given[0] + prevalence * given[1]


def effect_coded(log_table, axes):
    """The u-terms of these axes, by the textbook's alternating sum of means."""
    total = 0
    for size in range(len(axes) + 1):
        for kept in itertools.combinations(axes, size):
            others = tuple(axis for axis in range(log_table.ndim) if axis not in kept)
            total = total + (-1) ** (len(axes) - size) * log_table.mean(others, keepdims=True)
    return total.squeeze()


def metropolis(log_density, start, covariance, chains=400, steps=700, seed=0):
    """Draws (draws, parameters) from random-walk chains, for a density that takes (chains, parameters)."""
    rng, root = np.random.default_rng(seed), np.linalg.cholesky(covariance)
    points = start + rng.standard_normal((chains, len(start))) @ root.T
    heights, kept = log_density(points), []
    for step in range(steps):
        trial = points + 2.38 / np.sqrt(len(start)) * rng.standard_normal(points.shape) @ root.T
        found = log_density(trial)
        accept = np.log(rng.random(chains)) < found - heights
        points, heights = np.where(accept[:, None], trial, points), np.where(accept, found, heights)
        if step >= steps // 2 and step % 10 == 0:
            kept.append(points)
    return np.concatenate(kept)


def beta_on_logits(logits, successes, failures):
    """The log-density, up to a constant, that a Beta prior gives a logit."""
    return successes * special.log_expit(logits) + failures * special.log_expit(-logits)


def described(draws):
    return pd.DataFrame(draws).agg(["mean", "std"]).T.set_axis(["estimate", "sd"], axis=1)
