"""Calendars, the rows of `future`, series keys and short series, through each estimator."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from fixtures.make_models import SMALL_PARAMETERS, make_small_estimator, make_table
from pandas.testing import assert_frame_equal

import conceptscale as cs

pytestmark = [
    pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning"),
    pytest.mark.parametrize("name", SMALL_PARAMETERS),
]

KEYS = [("north", 1), ("north", 2), ("south", 1)]
HOURS = pd.date_range("2024-01-01", "2024-03-09 23:00", freq="h")
OPEN_HOURS = HOURS[(HOURS.day_of_week < 6) & (HOURS.hour >= 9) & (HOURS.hour < 17)]


def make_chain():
    "Three shops with the same opening hours. The last has only three rows before the final day."
    shops = [
        make_table(len(OPEN_HOURS), seed).set_axis(OPEN_HOURS).assign(region=region, store=store)
        for seed, (region, store) in enumerate(KEYS)
    ]
    table = pd.concat([*shops[:2], shops[2][-11:]])
    return table[table.index < OPEN_HOURS[-8]], table[table.index >= OPEN_HOURS[-8]]


@cache
def fit_chain_model(name):
    return make_small_estimator(name, series=["region", "store"]).fit(make_chain()[0])


def test_each_series_key_is_forecast_at_open_hours_even_with_a_short_history(name, tmp_path):
    history, future = make_chain()
    model = fit_chain_model(name)
    forecast = model.predict(history, future, levels=[80])
    assert_frame_equal(forecast[["region", "store"]], future[["region", "store"]])
    assert forecast.load.between(0, 2 * history.load.max()).all()
    assert list(model.backtest(history, start=OPEN_HOURS[-24]).columns[:2]) == ["region", "store"]
    cautions = model.cautions(history, future.assign(heat=1e3))
    assert name == "CrossScaleNet" or set(zip(cautions.region, cautions.store, strict=True)) == set(KEYS)
    model.save(tmp_path / "model.safetensors")
    assert_frame_equal(cs.load(tmp_path / "model.safetensors").predict(history, future, levels=[80]), forecast)


def test_an_explanation_has_the_rows_of_future_for_each_series_key(name):
    history, future = make_chain()
    future = future[future.index.hour != 12]
    model = fit_chain_model(name)
    forecast = model.predict(history, future)
    explanation = model.explain(history, future)
    assert list(forecast.index) == list(future.index)
    assert list(explanation.forecast.index) == [(key, time) for key in KEYS for time in future.index[:7]]
    np.testing.assert_allclose(explanation.forecast, forecast.load, rtol=1e-3, atol=1e-3)
    assert any("south" in axes.get_ylabel() for axes in explanation.plot(series=("south", 1)).axes)


def test_days_of_23_and_25_hours(name):
    table = make_table(5_400)
    model = make_small_estimator(name, horizon=24).fit(table[:600])
    for day, row_count in [("2024-03-31", 23), ("2024-10-27", 25)]:
        future = table.loc[day]
        history = table[table.index < future.index[0]]
        forecast = model.predict(history, future).load
        explained = model.explain(history, future).forecast
        assert len(forecast) == row_count
        assert list(forecast.index) == list(explained.index) == list(future.index)
        np.testing.assert_allclose(explained, forecast, rtol=1e-3, atol=1e-3)
