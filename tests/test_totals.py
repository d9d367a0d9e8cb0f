"""Totals over series, groups and periods, their explanations, and the attribution of errors."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from fixtures.make_models import HORIZON, KNOWN, SMALL_PARAMETERS, make_shop, make_small_estimator
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import conceptscale as cs
from conceptscale.baselines.naive import NaiveBaseline
from conceptscale.forecasters.error_attribution import estimate_level_shifts
from conceptscale.forecasters.totals import IncompleteTotalWarning

pytestmark = pytest.mark.filterwarnings(
    "error",
    "ignore::conceptscale.forecasters.input_checks.RangeWarning",
    "ignore::conceptscale.forecasters.totals.IncompleteTotalWarning",
)

REGIONS = {"a": "north", "b": "south", "c": "north"}
SHOPS = pd.concat(make_shop(shop, 1, 400, seed).assign(region=REGIONS[shop]) for seed, shop in enumerate(REGIONS))
TIMES = SHOPS.index.unique()


def split_shops(origin=360, table=SHOPS):
    return table[table.index < TIMES[origin]], table[table.index.isin(TIMES[origin : origin + HORIZON])]


HISTORY, FUTURE = split_shops()


@pytest.fixture(params=SMALL_PARAMETERS)
def name(request):
    return request.param


@cache
def fit_model(name):
    return make_small_estimator(name, series="shop", past=["meter"]).fit(split_shops(300)[0])


def make_panel(values, freq="D"):
    "Return a long table of `values` (series, rows)."
    times = pd.date_range("2021-01-04", periods=values.shape[1], freq=freq)
    return pd.concat(pd.DataFrame({"y": row, "item": item}, times) for item, row in enumerate(values))


def test_totals_sum_the_forecasts_and_their_explanations(name):
    model = fit_model(name)
    forecast = model.predict(HISTORY, FUTURE, levels=[80]).assign(region=lambda rows: rows.shop.map(REGIONS))
    total = model.predict_total(HISTORY, FUTURE)
    sums = forecast.groupby(level=0).sum(numeric_only=True)
    assert list(total.columns) == ["load", "load-lo-80", "load-hi-80"]
    assert total.index.equals(sums.index)
    np.testing.assert_allclose(total.load, sums.load)
    assert (total["load-hi-80"] - total["load-lo-80"]).between(0, sums["load-hi-80"] - sums["load-lo-80"]).all()
    np.testing.assert_allclose(model.explain_total(HISTORY, FUTURE).forecast, total.load, rtol=1e-5)

    regional = model.predict_total(HISTORY, FUTURE, by="region", freq="4h", levels=None)
    expected = forecast.groupby("region").load.resample("4h").sum()
    assert list(zip(regional.region, regional.index, strict=True)) == list(expected.index)
    np.testing.assert_allclose(regional.load, expected)
    explanation = model.explain_total(HISTORY, FUTURE, by="region", freq="4h")
    np.testing.assert_allclose(explanation.base + explanation.components.sum(axis=1), expected, rtol=1e-5)
    assert "south" in explanation.to_text(series="south")


def test_a_total_of_one_row_equals_predict(name):
    arguments = {"levels": [80, 99.9], "quantiles": [0.3]}
    expected = fit_model(name).predict(HISTORY, FUTURE, **arguments)
    assert_frame_equal(fit_model(name).predict_total(HISTORY, FUTURE, by="shop", **arguments), expected, rtol=1e-6)


@settings(max_examples=3)
@given(origin=st.integers(30, 390), corrupt_value=st.floats(width=32))
@example(origin=33, corrupt_value=0.0)  # the future has a missing known value
def test_totals_read_nothing_after_the_origin_but_the_known_columns(name, origin, corrupt_value):
    history, future = split_shops(origin)
    assume(name == "ConceptForecaster" or future[list(KNOWN)].notna().all(axis=None))  # the networks reject a gap
    later = SHOPS[SHOPS.index >= TIMES[origin]].assign(load=corrupt_value, meter=corrupt_value)
    later.loc[later.index > future.index.max(), "heat"] = corrupt_value
    expected = fit_model(name).predict_total(history, future[["shop", *KNOWN]], by="region")
    assert_frame_equal(fit_model(name).predict_total(history, later, by="region"), expected, check_exact=True)


@pytest.mark.parametrize(("shared_std", "level_std"), [(0, 0), (1, 0), (0, 0.5)])
def test_the_interval_of_a_total_matches_its_true_variance(shared_std, level_std):
    generator = np.random.default_rng(0)
    levels = generator.normal(0, level_std, (12, 700)).cumsum(axis=1)
    values = 100 + levels + generator.normal(0, shared_std, 700) + generator.normal(size=(12, 700))
    panel = make_panel(values)
    days = panel.index.unique()
    model = NaiveBaseline("naive", "y", series="item", lookback=28, horizon=7).fit(panel[panel.index < days[350]])
    totals = pd.concat(model.predict_total(panel[panel.index < day], freq="W") for day in days[350:700:35])
    # A week's naive error has seven noise terms, seven times the last one, and the level's k-th last step k times.
    variance = (7 + 7**2) * (12 + (12 * shared_std) ** 2) + 12 * level_std**2 * np.square(np.arange(1, 8)).sum()
    assert (totals["y-hi-80"] - totals["y-lo-80"]).mean() == pytest.approx(2 * 1.2816 * variance**0.5, rel=0.25)


def test_the_total_of_rare_sales_is_not_negative():
    panel = make_panel(np.random.default_rng(0).poisson(0.03, (5, 200)))
    total = cs.ConceptForecaster("y", series="item", horizon=7).fit(panel).predict_total(panel, levels=[80, 99])
    assert (np.diff(total[["y-lo-99", "y-lo-80", "y-hi-80", "y-hi-99"]]) >= 0).all()
    assert (total >= 0).all(axis=None)


@pytest.mark.parametrize(
    ("row_freq", "freq", "horizon"),
    [("D", "W", 17), ("D", "MS", 70), ("D", "ME", 70), ("MS", "QS", 7), ("ME", "YE", 20)],
)
def test_incomplete_periods_are_named(row_freq, freq, horizon):
    table = make_panel(np.random.default_rng(0).normal(50, 1, (1, 700)), row_freq).drop(columns="item")
    model = NaiveBaseline("naive", "y", lookback=24, horizon=horizon).fit(table[:298])
    with pytest.warns(IncompleteTotalWarning) as caught:
        total = model.predict_total(table[:298], freq=freq)
    counts = table.y[298 : 298 + horizon].resample(freq).count()
    assert list(total.index) == list(counts.index)
    assert total.attrs["is_complete"] == list(counts == table.y.resample(freq).count()[counts.index])
    assert str(caught[0].message) in total.attrs["notes"]


def test_series_that_end_on_different_dates_give_incomplete_totals():
    history = HISTORY[(HISTORY.shop != "a") | (HISTORY.index < TIMES[358])]
    with pytest.warns(IncompleteTotalWarning, match="4 periods"):
        total = fit_model("CrossScaleNet").predict_total(history)
    assert total.attrs["is_complete"] == [False] * 2 + [True] * (HORIZON - 2) + [False] * 2


def test_groups_of_several_series_columns():
    model = make_small_estimator("CrossScaleNet", series=["region", "shop"]).fit(HISTORY)
    forecast = model.predict(HISTORY, levels=[80])
    assert_frame_equal(model.predict_total(HISTORY, by=["region", "shop"]), forecast)
    np.testing.assert_allclose(model.explain_total(HISTORY, by=["region", "shop"]).forecast, forecast.load, rtol=1e-5)
    assert list(model.predict_total(HISTORY, by="region").region.unique()) == ["north", "south"]
    assert len(model.explain_error(HISTORY, None, FUTURE).components) == len(FUTURE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "regoin"}, "Did you mean 'region'"),
        ({"by": "sky"}, "constant within each series"),
        ({"freq": "monthly"}, "not a pandas frequency"),
        ({"freq": "min"}, "shorter than a row"),
    ],
)
def test_invalid_arguments_name_the_remedy(arguments, message):
    with pytest.raises(cs.InputError, match=message):
        fit_model("CrossScaleNet").predict_total(HISTORY, FUTURE, **arguments)


def test_error_components_sum_to_actual_minus_forecast(name):
    model = fit_model(name)
    plan = FUTURE.assign(heat=FUTURE.heat + 3, sky="rain")
    actual = FUTURE.drop(columns="meter").assign(load=FUTURE.load.mask(np.arange(len(FUTURE)) == 3))
    errors = actual.load - model.predict(HISTORY, plan).load.to_numpy()
    explanation = model.explain_error(HISTORY, plan, actual.iloc[::-1])
    assert list(explanation.components) == [*model.schema_.known, "level shift", "unexplained"]
    np.testing.assert_allclose(explanation.components.sum(axis=1), errors.dropna(), atol=1e-6)
    corrected = model.predict(HISTORY, FUTURE).load.to_numpy()
    np.testing.assert_allclose(
        explanation.components.iloc[:, -2:].sum(axis=1), (actual.load - corrected).dropna(), atol=1e-6
    )

    total = model.explain_error(HISTORY, plan, actual, total=True)
    np.testing.assert_allclose(total.components.sum(axis=1), errors.groupby(level=0).sum(), atol=1e-6)
    regional = model.explain_error(HISTORY, plan, actual, by="region")
    np.testing.assert_allclose(regional.error["south"], errors[actual.shop == "b"], atol=1e-6)
    assert "(south)" in regional.to_text("south")
    assert "<img" in total._repr_html_()


def test_a_plan_that_held_has_no_input_component():
    model = fit_model("SaliencyForecaster")
    explanation = model.explain_error(HISTORY, FUTURE, FUTURE.assign(load=FUTURE.load + 40))
    assert list(explanation.components) == ["level shift", "unexplained"]
    assert explanation.components["level shift"].mean() == pytest.approx(40, abs=6)
    with pytest.raises(cs.InputError, match="actual has no value of 'load'"):
        model.explain_error(HISTORY, FUTURE, HISTORY)


def test_noise_rarely_has_a_level_shift():
    shifts = estimate_level_shifts(np.random.default_rng(0).normal(size=(2000, 14)))
    assert shifts.any(axis=1).mean() < 0.1
