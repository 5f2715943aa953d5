"""A model bound to data, as the model and guide that stock Pyro trains."""

import torch

from latentsurvey.guides.pyro_guide import PyroGuide
from latentsurvey.program.mixture import Mixture
from latentsurvey.program.pyro_model import PyroModel
from latentsurvey.results.problem import Problem


def model_and_guide(problem: Problem) -> tuple[PyroModel, PyroGuide]:
    program, options = problem.program, problem.options
    generator = torch.Generator().manual_seed(options.seed)
    start = program.starts(problem.rows.preview, None, generator).values[:1]
    start = program.align(start, start[0])
    rows = problem.all_rows()
    # Training moves away from the start, so the states must suit more than the start.
    likelihood = program.scoring_likelihood(start, rows)
    has_traits = isinstance(likelihood, Mixture) and likelihood.space.traits > 0
    explicit = has_traits and options.guide in ("amortized", "mean-field")
    model = PyroModel(program.layout, likelihood, program.coding, rows, options.batch_size, explicit)
    return model, PyroGuide(model, options.guide, start[0], generator)
