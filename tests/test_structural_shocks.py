"""The structural model's shocks, counts, panels, missing values and predictive distribution."""

import numpy as np
import pandas as pd
import pytest
from fixtures.signals import (
    SIZES,
    add_noise,
    assert_forecast,
    compute_baseline,
    compute_seasonality,
    fit_and_predict,
    make_index,
    split_holdout,
    stack_series,
)

import conceptscale as cs


def compute_width(forecast, level=80):
    return (forecast[f"y-hi-{level}"] - forecast[f"y-lo-{level}"]).to_numpy()


# Shocks


@pytest.mark.parametrize(
    ("freq", "age", "value"),
    [("h", 3, 0), ("D", 1, 2000), ("B", 20, -5000), ("W-MON", 3, 0), ("MS", 12, 1e6), ("MS", 1, 2000)],
)
def test_an_outlier_changes_neither_the_forecast_nor_the_interval(freq, age, value):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    table = add_noise(index, compute_baseline(index))
    table.iloc[-horizon - age] = value
    forecast = fit_and_predict(table, horizon, levels=[80])
    np.testing.assert_allclose(forecast.y, compute_baseline(index)[-horizon:], atol=7)
    assert compute_width(forecast).mean() < 16


@pytest.mark.parametrize(
    ("freq", "age", "shift"), [("h", 60, 150), ("D", 10, -120), ("B", 15, 150), ("W-MON", 8, -120), ("MS", 6, 150)]
)
def test_a_level_shift_is_followed_with_an_unchanged_seasonality(freq, age, shift):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    expected = compute_baseline(index) + shift * (index >= index[-horizon - age])
    assert_forecast(add_noise(index, expected), expected, horizon, tolerance=12)


@pytest.mark.parametrize(("freq", "age"), [("h", 24 * 12), ("D", 42), ("B", 40)])
def test_a_changed_seasonality_is_followed(freq, age):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    is_affected = index.hour.isin([18, 19, 20]) if freq == "h" else index.day_of_week == 4
    expected = compute_baseline(index) - 80 * is_affected * (index >= index[-horizon - age])
    assert_forecast(add_noise(index, expected), expected, horizon, tolerance=14)


@pytest.mark.parametrize(
    ("freq", "start", "end"),
    [
        ("D", -300, -240),
        ("D", -400, -340),
        ("W-MON", -110, -45),
        ("MS", -46, -26),
    ],
)
def test_a_past_collapse_does_not_recur(freq, start, end):
    index = make_index(freq)
    horizon = 2 * SIZES[freq][1]
    factors = np.interp(np.arange(-len(index), 0), [start - 1, start + 1, (start + end) / 2, end], [1, 0.1, 0.15, 1])
    expected = compute_baseline(index) * factors
    assert_forecast(add_noise(index, expected, 0.015 * expected), expected, horizon, tolerance=16)


@pytest.mark.parametrize(("freq", "age"), [("h", 72), ("B", 15), ("W-MON", 10), ("MS", 8)])
def test_the_zeros_before_a_launch_are_ignored(freq, age):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    tables = {seed: add_noise(index, compute_baseline(index), seed=seed) * (1 + seed) for seed in range(6)}
    tables[0].iloc[: -horizon - age] = 0
    forecast = fit_and_predict(stack_series(tables), horizon).query("store == 0")
    np.testing.assert_allclose(forecast.y, compute_baseline(index)[-horizon:], atol=15)


@pytest.mark.parametrize(("freq", "age"), [("D", 20), ("W-MON", 8), ("MS", 7)])
def test_a_discontinued_item_stays_at_zero(freq, age):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    tables = {seed: add_noise(index, compute_baseline(index), seed=seed) for seed in range(3)}
    tables[0].iloc[-horizon - age :] = 0
    forecast = fit_and_predict(stack_series(tables), horizon)
    assert forecast.query("store == 0").y.between(0, 4).all()
    np.testing.assert_allclose(forecast.query("store == 1").y, compute_baseline(index)[-horizon:], atol=7)


@pytest.mark.parametrize("freq", SIZES)
def test_an_excluded_period_at_the_end_is_not_the_current_level(freq):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    table = add_noise(index, compute_baseline(index))
    table.iloc[-3 * horizon : -horizon] *= 0.3
    periods = [(index[-3 * horizon], index[-horizon - 1])]
    assert_forecast(table, compute_baseline(index), horizon, tolerance=7, excluded_periods=periods)


# Counts


@pytest.mark.parametrize(
    ("freq", "rate", "size"), [("D", 0.05, 1), ("B", 0.3, 40), ("W-MON", 0.2, 2.5), ("MS", 0.4, 6)]
)
def test_intermittent_forecasts_add_up_to_the_expected_total(freq, rate, size):
    index = make_index(freq)
    generator = np.random.default_rng(1)
    sales = (generator.random((20, len(index))) < rate) * generator.integers(1, 4, (20, len(index))) * size
    table = stack_series({number: pd.DataFrame({"y": values}, index) for number, values in enumerate(sales)})
    forecast = fit_and_predict(table, SIZES[freq][1], levels=[90])
    assert forecast.y.mean() == pytest.approx(2 * rate * size, rel=0.2)
    assert (forecast["y-lo-90"] == 0).mean() > 0.9 and (forecast.y >= 0).all()


def test_the_median_of_rare_sales_is_zero_and_the_quantiles_of_counts_are_integers():
    index = make_index("D")
    table = pd.DataFrame({"y": np.random.default_rng(2).poisson(0.3, len(index))}, index)
    forecast = fit_and_predict(table, 14, quantiles=[0.95], point_forecast="median")
    assert not forecast.y.any() and forecast["y-q95"].isin([1, 2]).all()


def test_a_weekday_without_sales_is_exactly_zero():
    index = make_index("D")
    expected = compute_baseline(index) * (index.day_of_week != 6)
    forecast = fit_and_predict(add_noise(index, expected, 0.02 * expected), 14, levels=[80])
    assert not forecast[forecast.index.day_of_week == 6].any(axis=None)
    np.testing.assert_allclose(forecast.y, expected[-14:], atol=7)


# Panels and short histories


@pytest.mark.parametrize("freq", ["D", "W-MON", "MS"])
def test_a_series_of_five_rows_and_a_new_size_gets_the_pooled_seasonality_and_effect(freq):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    flags = (np.random.default_rng(3).random((7, len(index))) < 0.2).astype(int)
    flags[6, -2] = 1
    expected = compute_baseline(index) * (1 + 0.4 * flags) * np.array([1, 2, 5, 10, 20, 50, 3000])[:, None]
    tables = {row: add_noise(index, expected[row], 0.015 * expected[row], row, flag=flags[row]) for row in range(7)}
    history, future = split_holdout(stack_series(tables), horizon)
    model = cs.ConceptForecaster("y", known="flag", series="store", horizon=horizon).fit(history.query("store < 6"))
    forecast = model.predict(history[-5:], future[-horizon:])
    np.testing.assert_allclose(forecast.y, expected[6, -horizon:], rtol=0.08)


@pytest.mark.parametrize("freq", ["D", "MS"])
def test_a_series_that_is_only_in_future_is_forecast_like_its_category(freq):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    sizes = {"kiosk": 1, "mall": 4}
    kinds = ["kiosk", "mall"] * 4
    tables = {
        number: add_noise(index, sizes[kind] * compute_baseline(index), seed=number, kind=kind)
        for number, kind in enumerate(kinds)
    }
    history, future = split_holdout(stack_series(tables), horizon)
    history = history.query("store < 7")
    model = cs.ConceptForecaster("y", known="kind", series="store", horizon=horizon).fit(history)
    forecast = model.predict(history, future).query("store == 7")
    np.testing.assert_allclose(forecast.y, 4 * compute_baseline(index)[-horizon:], rtol=0.1)


@pytest.mark.parametrize("freq", ["h", "YS"])
@pytest.mark.parametrize("values", [[10.5, 12, 11], [7.5] * 3, [-4] * 40, [0] * 40, [3] * 40, [1e9] * 40], ids=str)
def test_a_constant_or_three_row_series_is_forecast_at_its_level(freq, values):
    table = pd.DataFrame({"y": values}, make_index(freq, len(values)))
    forecast = cs.ConceptForecaster("y", horizon=6).fit(table).predict(table, levels=[80])
    np.testing.assert_allclose(forecast.y, np.mean(values), rtol=1e-3, atol=np.ptp(values) + 1e-6)
    assert np.isfinite(forecast).all(axis=None) and (compute_width(forecast) >= 0).all()


@pytest.mark.parametrize("freq", ["h", "B", "MS"])
def test_a_saved_model_follows_newer_history(freq, tmp_path):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    expected = compute_baseline(index) + 300 * (index >= index[len(index) * 3 // 4])
    table = add_noise(index, expected)
    cs.ConceptForecaster("y", horizon=horizon).fit(table[: len(index) // 2]).save(tmp_path / "model")
    np.testing.assert_allclose(cs.load(tmp_path / "model").predict(table[:-horizon]).y, expected[-horizon:], atol=12)


def test_fit_learns_from_the_last_rows():
    index = make_index("D")
    flag = np.isin(np.arange(len(index)), [470, 479, 488, 493, 498, 505]).astype(int)
    expected = compute_baseline(index) + 60 * flag
    assert_forecast(add_noise(index, expected, flag=flag), expected, 14, tolerance=8, known="flag")


# Missing values


@pytest.mark.parametrize(
    ("freq", "missing_count"), [("h", 1), ("h", 100), ("D", 1), ("B", 23), ("W-MON", 20), ("MS", 7)]
)
def test_missing_newest_targets_are_not_filled_forward_and_widen_the_interval(freq, missing_count):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    history = add_noise(index, compute_baseline(index))[:-horizon]
    model = cs.ConceptForecaster("y", horizon=horizon).fit(history)
    incomplete = history.copy()
    incomplete.iloc[-missing_count:] = np.nan
    forecast = model.predict(incomplete, levels=[80])
    np.testing.assert_allclose(forecast.y, compute_baseline(index)[-horizon:], atol=7)
    without_gap = model.predict(history[:-missing_count], levels=[80])  # the same observations, so the same noise
    assert compute_width(forecast).mean() > compute_width(without_gap).mean()


@pytest.mark.parametrize("freq", ["h", "D", "W-MON"])
def test_a_history_with_half_its_targets_missing_is_enough(freq):
    index = make_index(freq)
    table = add_noise(index, compute_baseline(index))
    table[np.random.default_rng(4).random(len(index)) < 0.5] = np.nan
    assert_forecast(table, compute_baseline(index), SIZES[freq][1], tolerance=8)


# The predictive distribution


@pytest.mark.parametrize("freq", ["D", "W-MON", "MS"])
@pytest.mark.parametrize("is_random_walk", [False, True])
def test_intervals_cover_and_widen_only_where_the_uncertainty_does(freq, is_random_walk):
    index = make_index(freq, 150)
    noise = np.random.default_rng(5).normal(0, 3, (40, len(index)))
    values = 300 + compute_baseline(index) + (noise.cumsum(axis=1) if is_random_walk else noise)
    table = stack_series({number: pd.DataFrame({"y": row}, index) for number, row in enumerate(values)})
    forecast = fit_and_predict(table, 9, levels=[80])
    actual = values[:, -9:].ravel()
    assert 0.7 < ((forecast["y-lo-80"] <= actual) & (actual <= forecast["y-hi-80"])).mean() < 0.92
    widths = compute_width(forecast).reshape(40, 9).mean(axis=0)
    assert widths[-1] / widths[0] == pytest.approx(3 if is_random_walk else 1, rel=0.3)


def test_a_lognormal_target_has_skewed_quantiles_and_a_mean_above_its_median():
    index = make_index("D")
    table = pd.DataFrame({"y": 100 * np.random.default_rng(6).lognormal(0, 0.7, len(index))}, index)
    forecast = fit_and_predict(table, 14, quantiles=[0.1, 0.5, 0.9]).mean()
    np.testing.assert_allclose(forecast[["y", "y-q10", "y-q50", "y-q90"]], [128, 41, 100, 245], rtol=0.2)


@pytest.mark.parametrize("freq", ["D", "MS"])
@pytest.mark.parametrize("sign", [1, -1])
def test_target_bounds_limit_the_forecast_and_its_quantiles(freq, sign):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    table = sign * add_noise(index, np.linspace(20, 104, len(index)) + 5 * compute_seasonality(index), 1).clip(
        upper=100
    )
    bounds = (0, 100) if sign > 0 else (-100, None)
    forecast = sign * fit_and_predict(table, horizon, levels=[99], target_bounds=bounds)
    assert forecast.max(axis=None) == 100 and forecast.y.min() > 90
