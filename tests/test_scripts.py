"""The scripts, on small problems."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import latentsurvey as ls

ROOT = Path(__file__).parents[1]
SWEEP = """
[base]
respondents = 3000
items = 12

[sweeps.ranks]
ranks = [1, 2]
guide = ["marginal"]
"""


def test_a_sweep_records_plots_and_skips_finished_cells(script, tmp_path, monkeypatch):
    (config := tmp_path / "sweep.toml").write_text(SWEEP)
    scaling = script("scaling", config, "--out", tmp_path)
    assert scaling.main() == 0
    results = pd.read_csv(tmp_path / "results.csv")
    assert results["ranks"].tolist() == [1, 2]
    assert results["converged"].all()
    assert results["rms_error_in_sds"].between(0.5, 1.5).all()
    assert results["coverage"].between(0.8, 1).all()
    assert results["peak_memory_mb"].between(50, 5000).all()
    np.testing.assert_allclose(results["answers_per_second"] * results["seconds"], 36_000)
    assert (tmp_path / "ranks.png").read_bytes().startswith(b"\x89PNG")
    events = EventAccumulator(str(min((tmp_path / "tensorboard").iterdir()))).Reload()
    assert events.Scalars("scaling/rmse")[0].value == pytest.approx(results["rmse"][0])

    # A longer sweep starts only its new cell, which is not recorded if it fails.
    started = []
    monkeypatch.setattr(scaling.launch, "run", lambda cell, *_: started.append(cell.ranks))
    config.write_text(SWEEP.replace("[1, 2]", "[1, 2, 3]"))
    assert scaling.main() == 1
    assert started == [3]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "results.csv"), results)


def test_the_shipped_config_sweeps_every_dimension_and_a_mistake_is_named(script, tmp_path, capsys):
    (config := tmp_path / "sweep.toml").write_text(SWEEP.replace("guide", "giude"))
    scaling = script("scaling", config, "--out", tmp_path)
    with pytest.raises(SystemExit, match="2"):
        scaling.main()
    assert "Did you mean 'guide'" in capsys.readouterr().err
    sweeps = scaling.Plan.read(ROOT / "configs/scaling.toml").sweeps.values()
    swept = {key for lists in sweeps for key, values in lists.items() if len(values) > 1}
    assert swept == {"respondents", "items", "guide", "batch_size", "device", "ranks"}


def test_the_pyro_loop_comes_near_the_built_in_fit(script):
    training, survey = script("train_with_pyro"), ls.example("sophistication")
    with torch.random.fork_rng([]), pyro.get_param_store().scope():
        torch.manual_seed(0)
        found = training.train(survey, "amortized", epochs=30, batch_size=256)
    reference = ls.ItemResponse(ls.Binary("Q1..Q19")).fit(survey).summary()
    errors = (found.T.to_numpy().ravel() - reference["estimate"]) / reference["sd"]
    assert (errors**2).mean() ** 0.5 < 0.75


def test_the_coverage_studys_samples_are_informative_and_its_weights_undo_that(script):
    coverage, rng = script("design_coverage"), np.random.default_rng(0)
    population = coverage.class_population(rng)
    samples = [coverage.draw_sample(population, rng) for _ in range(100)]
    totals = pd.Series([sample["weight"] @ sample["Q1"] for sample in samples])
    assert totals.mean() == pytest.approx(population["Q1"].sum(), abs=4 * totals.sem())
    assert pd.concat(samples)["Q1"].mean() > population["Q1"].mean() + 0.1


def test_the_coverage_study_prints_its_table(script, capsys):
    script("design_coverage", "--replications", 4, "--studies", "classes", "interviewers").main()
    header, _, *lines = (
        [cell.strip(" %") for cell in line.split("|")] for line in capsys.readouterr().out.splitlines()
    )
    table = pd.DataFrame(lines, columns=header)
    assert {"`prevalence`", "`effect_sd`"} < set(table["Parameter"])
    assert table["Design-based"].astype(float).mean() > 80 > table["Ignored"].astype(float).mean()


def test_the_feature_table_has_a_row_for_each_chosen_feature_and_skips_sizes_beyond_its_limit(script, capsys):
    names = ["fit-binary-mle", "score-csv*", "command-help"]
    times = script("feature_times", *names, "--sizes", 200, 400, "--cpu-time")
    times.main()
    header, _, *lines = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.split("\n\n")[0].split("\n"))
    assert header == ["Feature", "200, s", "400, s", "Growth", "Memory, MB"]
    assert [line[0] for line in lines] == ["`fit-binary-mle`", "`score-csv`", "`score-csv.gz`", "`command-help`"]
    assert all(float(cell.rstrip("×")) >= 0 for line in lines for cell in line[1:4])
    assert times.measure(times.FEATURES["fit-nuts"], times.Inputs(50_000, 0, Path())) is None
