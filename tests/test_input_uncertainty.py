"""Missing inputs, series of a new size, and range warnings, for the network estimators."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from fixtures.make_models import HORIZON, LOOKBACK, make_shop, make_small_estimator, make_table

import conceptscale as cs
from conceptscale.metrics import compute_coverage

pytestmark = pytest.mark.filterwarnings("error")

TABLE = make_table(1400)
ORIGINS = np.arange(640, 1390, 37)


@pytest.fixture(params=["ConceptTS", "CrossScaleNet", "SaliencyForecaster"])
def name(request):
    return request.param


@cache
def fit_model(name):
    return make_small_estimator(name, **{"ConceptTS": {"learning_rate": 0.01, "steps": 100}}.get(name, {})).fit(
        TABLE[:600]
    )


def score_interval(rows):
    "Return the coverage and the mean width of a backtest's 80% interval."
    lower = rows["forecast-lo-80"]
    upper = rows["forecast-hi-80"]
    return compute_coverage(rows.actual, lower, upper), (upper - lower).mean()


def backtest_origins(model, table):
    return model.backtest(table, table.index[ORIGINS[0]], stride=37, levels=[80])


@pytest.mark.parametrize("name", ["ConceptTS", "SaliencyForecaster"])
def test_a_missing_known_value_raises_except_in_a_backtest(name):
    model = fit_model(name)
    table = TABLE.assign(heat=TABLE.heat.mask(np.isin(np.arange(len(TABLE)), ORIGINS[:, None] + np.arange(2, HORIZON))))
    for method in (model.predict, model.explain, model.predict_total):
        with pytest.raises(cs.InputError, match=f"no value of 'heat' at {table.index[642]:%Y-%m-%d %H}"):
            method(table[:640], table[640:])
    assert score_interval(backtest_origins(model, table))[1] > score_interval(backtest_origins(model, TABLE))[1]


@pytest.mark.parametrize("missing_count", [1, 8, 20, LOOKBACK])
def test_missing_last_targets_widen_the_interval(name, missing_count):
    is_missing = np.isin(np.arange(len(TABLE)), ORIGINS[:, None] - 1 - np.arange(missing_count))
    table = TABLE.assign(load=TABLE.load.mask(is_missing))
    complete_coverage, complete_width = score_interval(backtest_origins(fit_model(name), TABLE))
    coverage, width = score_interval(backtest_origins(fit_model(name), table))
    assert coverage > min(complete_coverage, 0.8) - 0.1
    assert width > complete_width


@pytest.mark.parametrize("size", [1e-3, 0.3, 0.8, 1.2, 1.5, 5, 1e4])
def test_the_interval_of_a_new_size_covers_like_that_of_a_training_size(name, size):
    def measure_coverage(scale):
        table = make_shop("new", scale, 400, 7)
        return score_interval(fit_panel_model(name).backtest(table, table.index[LOOKBACK], stride=3, levels=[80]))[0]

    assert min(measure_coverage(1), 0.8) - 0.08 < measure_coverage(size) < 0.92


def test_the_interval_of_a_biased_series_is_the_same_in_predict_and_in_a_backtest(name):
    model = fit_panel_model(name)
    table = make_shop("new", 0.8, 200 + HORIZON, 7)
    forecast = model.predict(table[:200], table[200:], levels=[80])
    expected = model.backtest(table, table.index[200], levels=[80])
    np.testing.assert_allclose(forecast["load-hi-80"], expected["forecast-hi-80"], rtol=1e-5)


@cache
def fit_panel_model(name):
    shops = pd.concat([make_shop(label, 1, 400, seed) for seed, label in enumerate("abc")])
    return make_small_estimator(name, series="shop").fit(shops)


def test_rows_that_were_passed_to_fit_are_in_range(name, tmp_path):
    shops = pd.concat([make_shop(label, 1, 300, seed) for seed, label in enumerate("ab")])
    is_late = shops.index >= shops.index[280]
    shops.loc[is_late, ["load", "heat", "meter"]] *= 10
    shops.loc[is_late, "sky"] = "hail"
    make_small_estimator(name, series="shop").fit(shops).save(tmp_path / "model")
    is_past = shops.index < shops.index[300 - HORIZON]
    assert cs.load(tmp_path / "model").predict(shops[is_past], shops[~is_past]).attrs["cautions"] == []


@pytest.mark.parametrize(
    "growth", [np.linspace(100, 900, 800), np.geomspace(100, 900, 800), np.linspace(900, 100, 800)]
)
def test_a_trend_that_continues_is_in_range_and_a_jump_is_not(name, growth):
    table = pd.DataFrame({"load": growth + make_table(800).meter, "shop": "a"})
    model = make_small_estimator(name, known=None, series="shop").fit(table[:500])
    assert model.cautions(table).empty
    assert list(model.cautions(table[:520].assign(load=3000.0)).column) == ["load"]
