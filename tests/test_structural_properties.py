"""Invariants of the structural model on a panel with holidays, events, covariates, shocks and missing values."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from fixtures.signals import add_noise, compute_baseline, make_index, stack_series
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import conceptscale as cs

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")

INDEX = make_index("D", 200)
HORIZON = 5
TRAINING_ROWS = 150
QUANTILES = [0.01, 0.1, 0.4, 0.5, 0.6, 0.9, 0.99]
ORIGINS = st.integers(60, len(INDEX) - HORIZON)
FEW_EXAMPLES = settings(max_examples=6)


def make_store(size, seed):
    generator = np.random.default_rng(seed)
    price, orders = generator.normal(size=(2, len(INDEX)))
    closed = (np.arange(len(INDEX)) % 37 == 20).astype(int)
    expected = compute_baseline(INDEX) - 10 * price + 15 * np.roll(orders, 5) + 80 * (np.arange(len(INDEX)) > 120)
    table = add_noise(INDEX, expected, seed=seed + 10, price=price, orders=orders, closed=closed)
    table["y"] *= size * (1 - closed)
    table.iloc[generator.integers(0, len(INDEX), 6), 0] = [np.nan] * 5 + [900 * size]
    return table


STORES = {"small": make_store(0.5, 0), "large": make_store(1000, 1), "young": make_store(3, 2)[25:]}
COUNTS = make_store(1, 3).assign(y=lambda table: np.random.default_rng(4).poisson(0.8, len(table)) * (1 - table.closed))
PANEL = stack_series(STORES | {"counts": COUNTS})


def make_estimator(**parameters):
    events = pd.DataFrame({"name": "fair", "start": INDEX[[30, 90, 170]]})
    return cs.ConceptForecaster(
        "y",
        ["price", "closed"],
        series="store",
        lookback=14,
        horizon=HORIZON,
        country="US",
        events=events,
        **parameters,
    )


def split_at(table, origin):
    return table[table.index < INDEX[origin]], table[table.index.isin(INDEX[origin : origin + HORIZON])]


def corrupt_from(table, origin, value):
    corrupted = table.copy()
    corrupted.loc[table.index >= INDEX[origin], ["y", "orders"]] = value
    return corrupted


@pytest.fixture(scope="module")
def model():
    return make_estimator().fit(split_at(PANEL, TRAINING_ROWS)[0])


@FEW_EXAMPLES
@given(origin=ORIGINS, value=st.sampled_from([np.nan, 0, -1e9]))
def test_the_target_and_past_columns_after_the_origin_are_not_read(model, origin, value):
    table = PANEL.query("store == 'large'")
    tables = [table, corrupt_from(table, origin, value)]
    assert_frame_equal(*(model.predict(*split_at(each, origin), quantiles=QUANTILES) for each in tables))
    assert_frame_equal(*(model.explain(*split_at(each, origin)).components for each in tables))
    backtests = [model.backtest(each, INDEX[origin - 20], stride=10, levels=[80]) for each in tables]
    assert_frame_equal(*(rows[rows.origin <= INDEX[origin]].drop(columns="actual") for rows in backtests))


def test_validation_rows_do_not_change_the_pooled_coefficients():
    is_training = PANEL.index < INDEX[TRAINING_ROWS]
    validation = PANEL[~is_training]
    first, second = (
        make_estimator(past=[]).fit(PANEL[is_training], rows).structure_
        for rows in (validation, validation.assign(y=validation.y * (2 + validation.price.abs())))
    )
    assert first.calibration != second.calibration
    np.testing.assert_equal(first.to_dict() | {"calibration": None}, second.to_dict() | {"calibration": None})


@FEW_EXAMPLES
@given(origin=ORIGINS, store=st.sampled_from([*STORES, "counts"]))
def test_a_forecast_does_not_depend_on_the_other_series_in_the_call(model, origin, store):
    together = model.predict(*split_at(PANEL, origin), levels=[80])
    alone = model.predict(*split_at(PANEL[PANEL.store == store], origin), levels=[80])
    np.testing.assert_allclose(*(rows[rows.store == store].filter(regex="^y") for rows in (together, alone)), rtol=1e-6)


@FEW_EXAMPLES
@given(origin=ORIGINS)
def test_a_backtest_equals_predict_at_the_same_origin(model, origin):
    rows = model.backtest(PANEL, INDEX[origin - 17], stride=17, levels=[80])
    forecast = model.predict(*split_at(PANEL, origin), levels=[80])
    np.testing.assert_allclose(
        rows[rows.origin == INDEX[origin]].filter(regex="^forecast"), forecast.filter(regex="^y"), rtol=1e-6
    )


@FEW_EXAMPLES
@given(
    origin=ORIGINS,
    bounds=st.sampled_from([None, (0, 100), (1.5, None)]),
    point_forecast=st.sampled_from(["mean", "median"]),
)
def test_quantiles_are_ordered_and_bounded_and_components_sum_to_the_forecast(model, origin, bounds, point_forecast):
    model.set_params(target_bounds=bounds, point_forecast=point_forecast)
    try:
        forecast = model.predict(*split_at(PANEL, origin), quantiles=QUANTILES)
        explanations = {name: model.explain(*split_at(rows, origin)) for name, rows in PANEL.groupby("store")}
    finally:
        model.set_params(target_bounds=None, point_forecast="mean")
    lower, upper = bounds or (0, None)
    assert (np.diff(forecast.filter(like="y-q"), axis=1) >= 0).all()
    assert_frame_equal(forecast.filter(regex="^y").clip(lower, upper), forecast.filter(regex="^y"))
    for name, explanation in explanations.items():
        total = explanation.base + explanation.components.sum(axis=1)
        np.testing.assert_allclose(total, forecast.y[forecast.store == name], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("factor", [2.0**-30, 2.0**30])
@pytest.mark.parametrize("store_count", [1, 3])
def test_a_forecast_scales_with_the_target(factor, store_count):
    table = stack_series(dict(list(STORES.items())[:store_count]))
    forecasts = []
    for scale in (1, factor):
        history, future = split_at(table.assign(y=table.y * scale, price=table.price / scale), TRAINING_ROWS)
        forecasts.append(make_estimator().fit(history).predict(history, future, levels=[80]).filter(regex="^y") / scale)
    np.testing.assert_allclose(*forecasts, rtol=1e-3)


def test_a_table_without_a_decoder_imports_no_torch():
    code = """
import sys
import numpy as np, pandas as pd
import conceptscale as cs
table = pd.DataFrame(np.random.default_rng(0).random((90, 2)), pd.date_range("2024", periods=90), ["y", "price"])
model = cs.ConceptForecaster("y", "price", horizon=5, country="US").fit(table[:-5])
model.predict(table[:-5], table[-5:], levels=[80])
model.explain(table[:-5], table[-5:])
assert "torch" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
