"""The formulas of docs/converting.md, against what mirt 1.46.1 and poLCA 1.6.0.1 give on the bundled example."""

import math

import numpy as np
import pytest

import latentsurvey as ls

# From `mirt(x, 1, c(rep("2PL", 5), itemtype), TOL = 1e-8)`: the log-likelihood, Q1's a1 and d, and R's coefficients.
MIRT = [
    (
        ls.Ordinal,
        -8652.2615,
        1.4968,
        1.3193,
        {"discrimination": 1.7437, "threshold[1]": -1.0219, "threshold[2]": 1.3512},
    ),
    (
        ls.PartialCredit,
        -8651.8608,
        1.5022,
        1.3210,
        {"discrimination": 1.3789, "threshold[1]": 0 - 0.5793, "threshold[2]": 0.5793 - -0.2766},
    ),
    (
        ls.Nominal,
        -8648.4067,
        1.5110,
        1.3235,
        {"discrimination[1]": 1.3999 * 0.8083, "discrimination[2]": 1.3999 * 2, "intercept[2]": -0.4566},
    ),
]


@pytest.mark.parametrize(("family", "log_likelihood", "a1", "d", "converted"), MIRT)
def test_mirt(family, log_likelihood, a1, d, converted):
    survey = ls.example("sophistication")
    survey["R"] = np.digitize(survey["Q20"], [10, 14])
    fit = ls.ItemResponse([ls.Binary("Q1..Q5"), family("R")]).fit(survey, method="mle")
    assert fit.metrics["log_likelihood"] == pytest.approx(log_likelihood, abs=0.02)
    assert fit.items().loc["Q1", ["discrimination", "threshold"]].tolist() == pytest.approx([a1, -d], abs=0.005)
    assert fit.items().loc["R", list(converted)].to_dict() == pytest.approx(converted, abs=0.005)


def test_polca():
    """The values are from `poLCA(cbind(Q1, Q2, Q3, Q4, Q5) ~ Q20, x, 2)`."""
    survey = ls.example("sophistication")
    fit = ls.LatentClass("Q1..Q5", classes=2, covariates="Q20").fit(survey, method="mle")
    ours = fit.summary()["estimate"]
    slope = ours["coefficient[Q20,2]"]
    intercept = math.log(ours["baseline_prevalence[2]"] / ours["baseline_prevalence[1]"]) - slope * survey["Q20"].mean()
    assert fit.metrics["log_likelihood"] == pytest.approx(-6281.64208, abs=0.02)
    assert [intercept, slope] == pytest.approx([-6.556196, 0.508048], abs=0.005)
    assert ours[["prevalence[2]", "response[Q1,0,2]"]].tolist() == pytest.approx([0.412273, 0.039013], abs=0.0005)


def test_stans_long_data_is_read_as_it_is():
    wide = ls.example("sophistication").iloc[:, :5].set_axis(range(1, 6), axis=1)
    long = wide.rename_axis(index="jj", columns="kk").stack().rename("y").reset_index()
    model = ls.ItemResponse(ls.Binary("1..5"))
    fit = model.fit(long, long={"respondent": "jj", "item": "kk", "answer": "y"}, method="mle")
    assert fit.items().to_numpy() == pytest.approx(model.fit(wide.rename(columns=str), method="mle").items().to_numpy())
