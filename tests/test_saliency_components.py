"The components of the saliency estimators, and SaliencyForecaster's forecasts after a level shift."

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import conceptscale as cs

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")

ROW_COUNT = 3000
TRAIN_COUNT = 2400
HORIZON = 24
ORIGIN = ROW_COUNT - HORIZON
ROWS = np.arange(ROW_COUNT)
CYCLE = 3 * np.sin(2 * np.pi * ROWS / 24)
TIMES = pd.date_range("2022-01-03", periods=ROW_COUNT, freq="h")


def make_estimator(target="y", **arguments):
    return cs.SaliencyForecaster(target, **{"lookback": 72, "horizon": HORIZON, "steps": 80, "width": 16, **arguments})


def generate_autoregression(coefficient, seed=0):
    "An AR(1) process of unit variance."
    innovations = np.random.default_rng(seed).standard_normal(ROW_COUNT)
    return lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], innovations)


def add_shift(data, size, start, column="y"):
    return data.assign(**{column: data[column] + size * (start <= ROWS)})


@pytest.fixture(scope="module")
def stationary_data():
    return pd.DataFrame({"y": 100 + CYCLE + generate_autoregression(0.8)}, TIMES)


@pytest.fixture(scope="module")
def stationary_model(stationary_data):
    model = make_estimator().fit(stationary_data[:TRAIN_COUNT])
    assert model.network_.reversion.share.item() > 0.3
    return model


@pytest.fixture(scope="module")
def shop_data():
    generator = np.random.default_rng(1)
    promotion = (generator.random(ROW_COUNT) < 0.2).astype(float)
    temperature = 15 + 4 * np.cos(2 * np.pi * ROWS / 24) + 2 * generate_autoregression(0.5)
    target = 100 + CYCLE + 8 * promotion + temperature + generator.normal(0, 0.3, ROW_COUNT)
    columns = {"y": target, "promotion": promotion, "temperature": temperature, "noise": generator.random(ROW_COUNT)}
    return pd.DataFrame(columns, TIMES)


@pytest.fixture(scope="module")
def shop_model(shop_data):
    return make_estimator(known=["promotion", "temperature", "noise"]).fit(shop_data[:TRAIN_COUNT])


@pytest.mark.parametrize(("size", "duration"), [(2, 300), (-2, 300), (6, 20), (-6, 40), (30, 60), (30, 300)])
def test_a_stationary_target_stays_at_its_new_level(stationary_data, stationary_model, size, duration):
    shifted = add_shift(stationary_data, size, ORIGIN - duration)
    forecast = stationary_model.predict(shifted[:ORIGIN])["y"]
    observed_level = (shifted["y"] - CYCLE)[ORIGIN - min(duration, 72) : ORIGIN].mean()
    assert (forecast - CYCLE[ORIGIN:])[-12:].mean() == pytest.approx(observed_level, abs=0.4)


def test_an_ordinary_deviation_reverts(stationary_data, stationary_model):
    deviations = (stationary_data["y"] - 100 - CYCLE).to_numpy()
    origin = TRAIN_COUNT + int(deviations[TRAIN_COUNT:ORIGIN].argmax()) + 1
    forecast = stationary_model.predict(stationary_data[:origin])["y"]
    assert deviations[origin - 1] > 2
    assert (forecast - CYCLE[origin : origin + HORIZON])[-12:].mean() == pytest.approx(100, abs=0.4)


def test_a_refit_does_not_learn_to_revert_from_a_final_shift(stationary_data, stationary_model):
    shifted = add_shift(stationary_data, 4, ORIGIN - 200)[:ORIGIN]
    forecast = stationary_model.refit(shifted).predict(shifted)["y"]
    assert (forecast - CYCLE[ORIGIN:])[-12:].mean() == pytest.approx(104, abs=0.8)


def test_a_loaded_model_detects_shifts(stationary_data, stationary_model, tmp_path):
    history = add_shift(stationary_data, 6, ORIGIN - 30)[:ORIGIN]
    stationary_model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(cs.load(tmp_path / "model").predict(history), stationary_model.predict(history))


def test_the_map_of_a_shifted_window_is_on_the_new_rows(stationary_data, stationary_model):
    saliency = stationary_model.saliency(
        add_shift(stationary_data, 20, ORIGIN - 30)[ORIGIN - 72 : ORIGIN], step=HORIZON
    )
    assert saliency["y"][saliency.index <= 30].sum() > 0.9


@pytest.mark.parametrize("duration", [30, 300])
@pytest.mark.parametrize("cause", ["unknown", "temperature"])
def test_a_shift_beside_covariates_is_counted_once(shop_data, shop_model, duration, cause):
    shifted = add_shift(shop_data, 15, ORIGIN - duration)
    if cause == "temperature":
        shifted = add_shift(shifted, 15, ORIGIN - duration, "temperature")
    forecast = shop_model.predict(shifted[:ORIGIN], shifted[ORIGIN:])["y"]
    assert (forecast - shifted["y"][ORIGIN:]).abs().mean() < 1


@pytest.mark.parametrize("size", [0, 15])
def test_components_match_the_generated_ones(shop_data, shop_model, size):
    data = add_shift(shop_data, size, ORIGIN - 300)
    future = data[ORIGIN:]
    median_temperature = data["temperature"].median()
    explanation = shop_model.explain(data[:ORIGIN], future)
    components = explanation.components
    assert set(components) <= {"daily seasonality", "autoregression", "promotion", "temperature"}
    np.testing.assert_allclose(components["promotion"], 8 * future["promotion"], atol=0.5)
    np.testing.assert_allclose(components["temperature"], future["temperature"] - median_temperature, atol=0.5)
    np.testing.assert_allclose(components["daily seasonality"], CYCLE[ORIGIN:], atol=1.2)
    np.testing.assert_allclose(explanation.base, 100 + median_temperature + size, atol=0.5)


def test_daily_and_weekly_cycles_are_separate_components():
    weekend = 5 * ((TIMES.day_of_week >= 5) - 2 / 7)
    data = pd.DataFrame({"y": 50 + CYCLE + weekend + 0.3 * generate_autoregression(0)}, TIMES)
    components = make_estimator().fit(data[:ORIGIN]).explain(data[:ORIGIN]).components
    np.testing.assert_allclose(components["daily seasonality"], CYCLE[ORIGIN:], atol=0.4)
    np.testing.assert_allclose(components["weekly seasonality"], weekend[ORIGIN:], atol=0.4)


@pytest.mark.parametrize("target", ["y", "temperature"])
@pytest.mark.parametrize("sizes", [(1, 1), (1, 500)])
@pytest.mark.parametrize(
    ("estimator", "budget"),
    [
        (cs.SaliencyForecaster, {"steps": 5, "width": 8, "terms": 4}),
        (cs.CrossScaleNet, {"epochs": 1, "steps_per_epoch": 2}),
    ],
)
def test_components_and_a_constant_base_sum_to_the_forecast(shop_data, estimator, budget, sizes, target):
    data = pd.concat(
        shop_data[:200].assign(y=size * shop_data["y"], shop=name) for name, size in zip("ab", sizes, strict=True)
    )
    model = estimator(["y", "temperature"], series="shop", lookback=24, horizon=6, **budget).fit(data)
    explanation = model.explain(data, target=target)
    total = explanation.base + explanation.components.sum(axis=1)
    np.testing.assert_allclose(total, model.predict(data)[target], rtol=1e-9)
    assert (explanation.base.groupby("shop").nunique() == 1).all()
    assert "autoregression" in explanation.components
    assert target not in explanation.components
