"""Error measures, against scikit-learn and against their definitions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from conceptscale import metrics
from conceptscale.errors import InputError

QUANTILES = [0.1, 0.5, 0.9]


def make_sample(seed, shape):
    rng = np.random.default_rng(seed)
    actual = np.where(rng.random(shape) < 0.2, np.nan, rng.normal(10, 3, shape))
    return actual, rng.normal(10, 3, shape)


@given(seed=st.integers(0, 1000))
def test_point_errors_match_scikit_learn_on_the_observed_values(seed):
    actual, forecast = make_sample(seed, 50)
    observed = (actual[~np.isnan(actual)], forecast[~np.isnan(actual)])
    assert metrics.compute_mae(actual, forecast) == pytest.approx(sklearn_metrics.mean_absolute_error(*observed))
    assert metrics.compute_mse(actual, forecast) == pytest.approx(sklearn_metrics.mean_squared_error(*observed))
    assert metrics.compute_rmse(actual, forecast) == pytest.approx(sklearn_metrics.root_mean_squared_error(*observed))
    assert metrics.compute_bias(actual, forecast) == pytest.approx(observed[1].mean() - observed[0].mean())
    expected_loss = sklearn_metrics.mean_pinball_loss(*observed, alpha=0.9)
    assert metrics.compute_quantile_loss(actual, forecast, 0.9) == pytest.approx(expected_loss)


@given(seed=st.integers(0, 1000), season_length=st.integers(1, 7))
def test_scaled_errors_match_a_loop_over_series(seed, season_length):
    actual, forecast = make_sample(seed, (3, 20))
    history, _ = make_sample(seed + 1, (3, 40))
    quantile_forecasts = forecast[..., None] + [-2, 0, 2]
    expected = []
    for index in range(3):
        differences = pd.Series(history[index]).diff(season_length)
        errors = pd.Series(actual[index] - forecast[index])
        loss = np.mean(
            [
                metrics.compute_quantile_loss(actual[index], quantile_forecasts[index, :, column], quantile)
                for column, quantile in enumerate(QUANTILES)
            ]
        )
        scale = differences.abs().mean()
        rmsse = np.sqrt(errors.pow(2).mean() / differences.pow(2).mean())
        expected.append([errors.abs().mean() / scale, rmsse, 2 * loss / scale])
    scores = [
        metrics.compute_mase(actual, forecast, history, season_length),
        metrics.compute_rmsse(actual, forecast, history, season_length),
        metrics.compute_scaled_quantile_loss(actual, quantile_forecasts, QUANTILES, history, season_length),
    ]
    np.testing.assert_allclose(scores, np.mean(expected, axis=0))


@pytest.mark.filterwarnings("error")
def test_an_undefined_error_is_nan_without_a_warning():
    assert np.isnan(metrics.compute_mae([], []))
    np.testing.assert_array_equal(metrics.compute_mae([[1, np.nan]], [[3, 3]], axis=0), [2, np.nan])
    assert np.isnan(metrics.compute_mase([1], [2], history=[1, 2], season_length=2))


def test_a_constant_history_is_skipped():
    history = [[5, 5, 5], [0, 2, 4]]
    np.testing.assert_array_equal(metrics.compute_mase([[5], [6]], [[9], [7]], history, axis=()), [np.nan, 0.5])
    assert metrics.compute_mase([[5], [6]], [[9], [7]], history) == 0.5


def test_coverage_includes_the_bounds_and_skips_missing_values():
    assert metrics.compute_coverage([0, 1, 2, -1, np.nan], 0, 1) == 0.5
    assert metrics.compute_coverage([3], -np.inf, np.inf) == 1


def test_unsigned_integers_do_not_wrap_and_pandas_indexes_are_ignored():
    actual = pd.Series([3, 1], index=["a", "b"], dtype="uint8")
    forecast = pd.Series([1, 1], index=["b", "c"], dtype="uint8")
    assert metrics.compute_bias(actual, forecast) == -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.compute_quantile_loss([1], [1], 90), "from 0 to 1"),
        (lambda: metrics.compute_quantile_loss([1], [[1, 2]], QUANTILES), "3 quantiles"),
        (lambda: metrics.compute_mase([1], [1], [1, 2], season_length=0), "season_length"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
