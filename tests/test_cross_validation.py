"""Cross-validation refits at each origin, and never sees a later row."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from fixtures.make_models import HORIZON, SMALL_PARAMETERS, make_shop, make_small_estimator, make_table
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import conceptscale as cs
from conceptscale.forecasters.base import Forecaster

pytestmark = pytest.mark.filterwarnings("error", "ignore::conceptscale.forecasters.input_checks.RangeWarning")

TABLE = make_table(300)


def make_shops(*lengths):
    return pd.concat(make_shop(f"shop {seed}", 1, length, seed) for seed, length in enumerate(lengths))


@pytest.mark.parametrize("name", SMALL_PARAMETERS)
def test_each_origin_equals_a_fit_and_a_forecast(name):
    model = make_small_estimator(name)
    table = TABLE.assign(load=TABLE.load.mask(TABLE.index >= TABLE.index[290]))
    rows = cs.cross_validate(model, table, n_windows=2, step_size=5).forecasts
    assert not model.__sklearn_is_fitted__()
    assert list(rows.origin.unique()) == list(TABLE.index[[277, 282]])
    first = rows[:HORIZON]
    expected = model.fit(table[:277]).predict(table[:277], table[277:], levels=[80])
    np.testing.assert_allclose(first.filter(like="forecast"), expected, rtol=1e-4)
    assert (first.naive == TABLE.load.iloc[276]).all()
    assert list(first["seasonal naive"]) == list(TABLE.load[253:261])
    assert list(first.actual) == list(TABLE.load[277:285])


def test_the_summaries_score_the_forecasts():
    result = cs.cross_validate(make_small_estimator("CrossScaleNet"), TABLE, n_windows=2)
    rows = result.forecasts
    assert list(result.summary().index) == ["CrossScaleNet", "naive", "seasonal naive"]
    assert result.summary().mae["naive"] == pytest.approx((rows.naive - rows.actual).abs().mean())
    expected = (rows.forecast - rows.actual).groupby(rows.step).mean()
    np.testing.assert_allclose(result.summarize_by("step").bias.xs("CrossScaleNet", level="model"), expected)
    assert "seasonal naive" in repr(result)
    assert "<img" in result._repr_html_()


def test_several_targets_are_scored_apart():
    result = cs.cross_validate(make_small_estimator("CrossScaleNet", target=["load", "meter"]), TABLE, n_windows=1)
    assert list(result.summary().index.unique("target")) == ["load", "meter"]
    assert len(result.plot().axes) == 2


def test_series_with_different_ends_are_all_scored_by_few_fits():
    lengths = range(200, 212)
    model = make_small_estimator("CrossScaleNet", series="shop", epochs=1)
    with patch.object(Forecaster, "fit", autospec=True, side_effect=Forecaster.fit) as fit:
        result = cs.cross_validate(model, make_shops(*lengths), n_windows=1)
    assert fit.call_count == 3
    assert sorted(result.forecasts.groupby("shop").time.max()) == [TABLE.index[length - 1] for length in lengths]


def test_a_short_series_is_left_out_with_a_note():
    result = cs.cross_validate(make_small_estimator("CrossScaleNet", series="shop"), make_shops(200, 12), n_windows=2)
    assert set(result.forecasts.shop) == {"shop 0"}
    assert "Left out 2 of 4 forecasts" in repr(result)


@pytest.mark.parametrize("name", ["ConceptForecaster", "CrossScaleNet"])
@settings(max_examples=2)
@given(boundary=st.integers(184, 204), seed=st.integers(0, 99))
def test_no_forecast_depends_on_a_later_row_of_any_series(name, boundary, seed):
    shops = make_shops(200, 215)
    changed = shops.copy()
    is_later = shops.index >= TABLE.index[boundary]
    changed.loc[is_later, ["load", "meter"]] = np.random.default_rng(seed).uniform(0, 500, (is_later.sum(), 2))
    model = make_small_estimator(name, series="shop", known=None, past=["meter"])
    expected, rows = (cs.cross_validate(model, table, n_windows=2).forecasts for table in (shops, changed))
    is_earlier = expected.origin <= TABLE.index[boundary]
    assert is_earlier.any()
    assert_frame_equal(rows[is_earlier].drop(columns="actual"), expected[is_earlier].drop(columns="actual"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"n_windows": 0}, "n_windows"), ({"step_size": 0}, "step_size"), ({"n_windows": 40}, "Lower n_windows=40")],
)
def test_invalid_arguments_name_the_remedy(arguments, message):
    with pytest.raises(cs.InputError, match=message):
        cs.cross_validate(make_small_estimator("CrossScaleNet"), TABLE, **arguments)
