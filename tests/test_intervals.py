"""Intervals and leak checks, on forecasts whose errors are known."""

import numpy as np
import pandas as pd
import pytest

from conceptscale.data.schema import Schema
from conceptscale.data.windows import make_backtest_windows
from conceptscale.forecasters.input_checks import find_leaks
from conceptscale.forecasters.intervals import Calibration, sample_calibration_windows

pytestmark = pytest.mark.filterwarnings("error")

ROW_COUNT = 6000
HORIZON = 12
HOURS = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h")
NOISE = np.random.default_rng(0).normal(size=(3, ROW_COUNT))


def forecast_last_value(windows):
    last = [windows.read_channel(target, np.full((1, HORIZON), -1)) for target in range(len(windows.schema.targets))]
    return np.stack(last, axis=-1)


def forecast_zero(windows):
    return np.zeros((len(windows), HORIZON, len(windows.schema.targets)))


def evaluate_intervals(columns, forecaster, level=80):
    "Calibrate on the first half. For the second: whether each value was covered (NaN if missing), and the widths."
    table = pd.DataFrame(columns, HOURS)
    schema = Schema.fit(table[: ROW_COUNT // 2], list(columns))
    validation, test_windows = (
        make_backtest_windows(rows, schema, 48, HORIZON) for rows in (table[: ROW_COUNT // 2], table[ROW_COUNT // 2 :])
    )
    sample = sample_calibration_windows(validation)
    lower, upper = (
        Calibration.fit(sample, forecaster(sample))
        .compute_bounds(test_windows, forecaster(test_windows), [level])
        .values()
    )
    actual = test_windows.get_actuals()
    assert np.isfinite(upper - lower).all()
    return np.where(np.isnan(actual), np.nan, (lower <= actual) & (actual <= upper)), upper - lower


def test_a_random_walks_interval_grows_as_the_root_of_the_step():
    covered, width = evaluate_intervals({"walk": NOISE[0].cumsum()}, forecast_last_value)
    assert width[:, 8].mean() / width[:, 0].mean() == pytest.approx(3, rel=0.2)
    np.testing.assert_allclose(covered.mean(axis=(0, 2)), 0.8, atol=0.07)


@pytest.mark.parametrize("level", [20, 80, 97.5])
def test_normal_noise_gets_the_normal_quantile(level):
    covered, width = evaluate_intervals({"noise": NOISE[0]}, forecast_zero, level)
    assert np.median(width) / 2 == pytest.approx({20: 0.253, 80: 1.282, 97.5: 2.241}[level], rel=0.1, abs=0.05)
    assert 100 * covered.mean() == pytest.approx(level, abs=3)


def test_calm_and_volatile_periods_each_get_their_own_width():
    is_volatile = np.arange(ROW_COUNT) // 500 % 2 == 1
    covered, width = evaluate_intervals({"noise": NOISE[0] * np.where(is_volatile, 10, 1)}, forecast_zero)
    is_volatile = is_volatile[ROW_COUNT // 2 + 48 :][: len(width)]
    assert np.median(width[is_volatile]) > 6 * np.median(width[~is_volatile])
    assert [covered[is_volatile].mean(), covered[~is_volatile].mean()] == pytest.approx([0.8, 0.8], abs=0.08)


def test_each_target_is_covered_whatever_its_unit_and_noise():
    columns = {"walk": 1e9 * NOISE[0].cumsum(), "noise": 1e-9 * NOISE[1], "offset": 1e6 + NOISE[2]}
    covered, _ = evaluate_intervals(columns, forecast_last_value)
    np.testing.assert_allclose(covered.mean(axis=(0, 1)), 0.8, atol=0.05)


def test_a_constant_or_missing_lookback_keeps_a_wide_interval():
    for fill_value in (0.0, np.nan):
        _, width = evaluate_intervals(
            {"noise": np.where(np.arange(ROW_COUNT) < ROW_COUNT - 100, NOISE[0], fill_value)}, forecast_zero
        )
        assert width[-1].min() > 0.5 * np.median(width)


def test_intermittent_demand_and_sparse_observations_are_covered():
    covered, width = evaluate_intervals({"demand": np.where(NOISE[0] > 1.5, 5.0, 0.0)}, forecast_zero)
    assert not width.any() and covered.mean() > 0.9
    assert evaluate_intervals({"demand": np.where(NOISE[0] > 1.5, 5.0, 0.0)}, forecast_zero, 98)[0].mean() > 0.96
    covered, _ = evaluate_intervals({"noise": np.where(HOURS.hour % 6, np.nan, NOISE[0])}, forecast_zero)
    assert np.nanmean(covered) == pytest.approx(0.8, abs=0.07)


def find_column_leaks(columns, series=None):
    table = pd.DataFrame(columns, HOURS)
    known = [column for column in columns if column not in ("y", series)]
    return find_leaks(make_backtest_windows(table, Schema.fit(table, "y", known, None, series), 48, HORIZON))


def test_a_monotone_or_partial_copy_is_a_leak_and_a_strong_covariate_is_not():
    assert "'x'" in find_column_leaks({"y": np.exp(3 * NOISE[0]), "x": -NOISE[0], "flat": 1.0})[0]
    assert "'x'" in find_column_leaks({"y": NOISE[0], "x": np.where(NOISE[1] > 0.5, NOISE[0], np.nan)})[0]
    assert not find_column_leaks({"y": NOISE[0] + 0.5 * NOISE[1], "x": NOISE[0], "z": NOISE[2], "flat": 1.0})


def test_a_column_that_only_identifies_the_series_is_no_leak():
    size = np.repeat([1.0, 30.0, 1000.0], ROW_COUNT // 3)
    shops = {"shop": size.astype(str), "y": size * (10 + NOISE[0]), "area": size, "staff": size * (10 + NOISE[1])}
    assert not find_column_leaks(shops, "shop")
    assert "'till'" in find_column_leaks(shops | {"till": 3 * shops["y"]}, "shop")[0]
