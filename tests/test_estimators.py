"""The estimator contract, checked on each estimator."""

import json
import pickle
import random
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from unittest.mock import Mock, patch

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures.make_models import HORIZON, KNOWN, LOOKBACK, SMALL_PARAMETERS, make_shop, make_small_estimator, make_table
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from sklearn.base import clone

import conceptscale as cs
from conceptscale import training
from conceptscale.data import alignment, columns
from conceptscale.forecasters.input_checks import LeakWarning, RangeWarning
from conceptscale.forecasters.serialization import read_model, write_model

pytestmark = pytest.mark.filterwarnings("error", "ignore::conceptscale.forecasters.input_checks.RangeWarning")

TABLE = make_table(720)
TRAIN = TABLE[:480]
VALIDATION = TABLE[480:600]
ORIGIN = 600
SERIES_SCALES = {"small": 1, "large": 1000, "medium": 30}
# The estimators that are one neural network, and read only the look-back.
NETWORK_NAMES = [name for name in SMALL_PARAMETERS if name != "ConceptForecaster"]


@pytest.fixture(params=SMALL_PARAMETERS)
def name(request):
    return request.param


@cache
def get_fitted_model(name):
    return make_small_estimator(name).fit(TRAIN, VALIDATION)


@pytest.fixture
def model(name):
    return get_fitted_model(name)


def split_at_origin(table, origin=ORIGIN):
    "The history and the future at a row."
    return table[:origin], table[origin : origin + HORIZON]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-4 * np.nanmax(np.abs(expected)))


def assert_plausible_forecast(model, table, origin=ORIGIN):
    "Finite, and within the target's range, give or take that range."
    forecast = model.predict(*split_at_origin(table, origin), levels=[80])
    target = table["load"].astype(float).replace([np.inf, -np.inf], np.nan)
    tolerance = target.max() - target.min() or 0.5 * abs(target.max()) or 0.5
    assert np.isfinite(forecast).all(axis=None) and forecast.index.equals(table.index[origin : origin + HORIZON])
    assert forecast["load"].between(target.min() - tolerance, target.max() + tolerance).all()
    return forecast


def read_saved_state(model, directory):
    "Everything that was fitted, as it goes into a file."
    model.save(directory / "model.safetensors")
    description, weights = read_model(directory / "model.safetensors")
    return json.loads(description), {key: weight.tolist() for key, weight in weights.items()}


# The interface


def test_the_forecast_beats_the_training_median(model):
    rows = model.backtest(TABLE, start=TABLE.index[ORIGIN])
    assert (rows.forecast - rows.actual).abs().mean() < 0.8 * (rows.actual - TRAIN.load.median()).abs().mean()


@pytest.mark.parametrize(("method", "table_count"), [("fit", 1), ("fit", 2), ("refit", 1), ("backtest", 1)])
def test_each_table_is_parsed_aligned_and_encoded_once(method, table_count):
    table = pd.concat([make_shop(label, 1, 300, seed) for seed, label in enumerate("ab")]).reset_index()
    model = make_small_estimator("CrossScaleNet", series="shop", time="time", lookback=None, horizon=None)
    is_train = table.time < table.time[250]
    if method != "fit":
        model.fit(table[is_train])
    tables = [table] if table_count == 1 else [table[is_train], table[~is_train]]
    with ExitStack() as stack:
        mocks = [
            stack.enter_context(patch.object(module, function_name, wraps=getattr(module, function_name)))
            for module, function_name in [
                (columns, "set_time_index"),
                (alignment, "factorize_series"),
                (alignment, "_snap_to_grid"),
            ]
        ]
        encode = stack.enter_context(
            patch.object(columns, "_copy_numeric_columns", wraps=columns._copy_numeric_columns)
        )
        getattr(model, method)(*tables)
    assert [mock.call_count for mock in mocks] == [table_count] * len(mocks)
    assert sum(len(call.args[0]) for call in encode.call_args_list) == len(table)


def test_the_base_class_does_not_import_torch():
    script = "import sys, conceptscale.forecasters.base; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_scikit_learn_conventions(model, tmp_path):
    unfitted = clone(model)
    assert unfitted.get_params() == model.get_params() and type(model).__name__ in repr(model)
    assert not [attribute for attribute in vars(unfitted) if attribute.endswith("_")]
    assert unfitted.set_params(seed=3).seed == 3 and model.seed == 0
    calls = [(unfitted.predict, TABLE), (unfitted.backtest, TABLE), (unfitted.refit, TABLE), (unfitted.explain, TABLE)]
    for method, argument in [*calls, (unfitted.cautions, TABLE), (unfitted.save, tmp_path / "model")]:
        with pytest.raises(ValueError, match="not fitted"):
            method(argument)


def test_results_are_in_the_input_time_zone(model):
    history, future = split_at_origin(TABLE)
    forecast = model.predict(history, future)
    assert list(forecast.columns) == ["load"] and forecast.index.equals(future.index)
    assert str(forecast.index.tz) == "Europe/Paris" and forecast.index.name == "time"
    converted = model.predict(history.tz_convert("Asia/Tokyo"), future.tz_convert("Asia/Tokyo"))
    assert_frame_equal(converted, forecast.tz_convert("Asia/Tokyo"))


def test_a_backtest_is_long_and_keeps_missing_actuals(model):
    table = TABLE.assign(load=TABLE.load.mask(TABLE.index == TABLE.index[ORIGIN + 2]))
    rows = model.backtest(table, start=table.index[ORIGIN], stride=5)
    assert list(rows.columns) == ["origin", "time", "target", "actual", "forecast"]
    assert list(rows.origin.unique()) == list(table.index[ORIGIN : 1 - HORIZON : 5]) and set(rows.target) == {"load"}
    np.testing.assert_array_equal(rows.actual, table.load[rows.time])
    assert rows.actual.isna().any() and rows.forecast.notna().all()


def test_a_backtest_starts_after_the_rows_that_were_passed_to_fit(model, tmp_path):
    assert model.training_end_ == VALIDATION.index[-1]
    assert_frame_equal(model.backtest(TABLE, stride=7), model.backtest(TABLE, start=TABLE.index[ORIGIN], stride=7))
    assert model.backtest(TABLE[ORIGIN:]).origin.min() == TABLE.index[ORIGIN + LOOKBACK]
    model.save(tmp_path / "model")
    with pytest.raises(cs.InputError, match="pass start="):
        cs.load(tmp_path / "model").backtest(TABLE[: ORIGIN + HORIZON - 1])


def test_quantiles_are_named_in_percent_and_agree_with_levels(model):
    forecast = model.predict(*split_at_origin(TABLE), levels=[95], quantiles=[0.5, 0.025])
    assert list(forecast.columns) == ["load", "load-lo-95", "load-hi-95", "load-q2.5", "load-q50"]
    assert_close(forecast["load-q2.5"], forecast["load-lo-95"])
    assert_close(model.backtest(TABLE, stride=200, quantiles=[0.5])["forecast-q50"], forecast["load-q50"])
    with pytest.raises(cs.InputError, match=r"pass 80 for 0\.8"):
        model.predict(*split_at_origin(TABLE), levels=[0.8])
    with pytest.raises(cs.InputError, match=r"pass 0\.1 for 10"):
        model.predict(*split_at_origin(TABLE), quantiles=[10])


def test_a_backtest_too_large_for_memory_is_rejected_at_once(model, monkeypatch):
    monkeypatch.setattr("conceptscale.forecasters.base.MAX_BACKTEST_ROWS", 1000)
    with pytest.raises(cs.InputError, match="5,512 rows, and the limit is 1,000"):
        model.backtest(TABLE, start=TABLE.index[LOOKBACK])


def test_the_default_window_is_noted(name):
    table = TABLE[:300].set_axis(pd.date_range("2020", periods=300))
    model = make_small_estimator(name, lookback=None, horizon=None, known=None).fit(table)
    assert (model.lookback_, model.horizon_, model.lookback, model.horizon) == (56, 14, None, None)
    assert "No horizon was given, so it is 14 rows (14 days)." in model.notes_
    if name in NETWORK_NAMES:
        assert "The intervals rest on only 37 validation rows, so they are rough." in model.notes_
    assert model.notes_[0] in model.refit(table).notes_


@pytest.mark.parametrize(("lookback", "horizon"), [(1, 1), (7, 13)])
def test_unusual_window_lengths(name, lookback, horizon):
    model = make_small_estimator(name, lookback=lookback, horizon=horizon).fit(TRAIN)
    forecast = model.predict(TABLE[:ORIGIN], TABLE[ORIGIN:], levels=[80])
    assert forecast.shape == (horizon, 3) and np.isfinite(forecast).all(axis=None)


def test_several_targets(name):
    model = make_small_estimator(name, target=["load", "meter"])
    if not model.supports_multiple_targets:
        with pytest.raises(cs.InputError, match="one target"):
            model.fit(TRAIN)
        return
    forecast = model.fit(TRAIN).predict(*split_at_origin(TABLE), levels=[80])
    assert list(forecast.columns) == ["load", "load-lo-80", "load-hi-80", "meter", "meter-lo-80", "meter-hi-80"]
    rows = model.backtest(TABLE[: ORIGIN + HORIZON], start=TABLE.index[ORIGIN])
    assert_close(rows.pivot(index="time", columns="target", values="forecast"), forecast[["load", "meter"]])
    assert (forecast["meter"] < 0).any() and (forecast["load-lo-80"] >= 0).all()


# Unusual frames


@pytest.mark.parametrize("dtype", ["int64", "Int64", "bool"])
def test_targets_that_are_not_floats(name, dtype):
    load = TABLE.load.ffill().round()
    table = TABLE.assign(load=(load > 50 if dtype == "bool" else load).astype(dtype))
    if dtype == "Int64":
        table.loc[table.index[[100, ORIGIN - 1]], "load"] = pd.NA
    assert_plausible_forecast(make_small_estimator(name).fit(table[:ORIGIN]), table)


@pytest.mark.parametrize("value", [0.0, 7.0])
def test_a_constant_target(name, value):
    table = TABLE.assign(load=value)
    assert_plausible_forecast(make_small_estimator(name).fit(table[:ORIGIN]), table)


def test_unusable_columns_and_infinities(name):
    rows = np.arange(len(TABLE))
    table = TABLE.assign(flat=1.0, empty=np.nan, row=rows, key=[f"id-{row}" for row in rows], open=rows % 24 > 7)
    table.iloc[[50, 300, ORIGIN - 3], :2] = [np.inf, -np.inf]
    model = make_small_estimator(name, known=[*KNOWN, "flat", "open"]).fit(table[:ORIGIN])
    forecast = assert_plausible_forecast(model, table)
    assert {*model.schema_.past} - {*model.known} == {"meter"} and all(
        f"{excluded!r}" in str(model.notes_) for excluded in ("row", "key", "empty")
    )
    assert_frame_equal(model.predict(*split_at_origin(table.replace([np.inf, -np.inf], np.nan)), levels=[80]), forecast)


@pytest.mark.parametrize("unit", [1e10, 1e-10])
def test_the_unit_has_no_effect(name, unit):
    table = TABLE.assign(load=TABLE.load * unit, heat=TABLE.heat / unit)
    model = make_small_estimator(name).fit(table[:480], table[480:600])
    forecast = assert_plausible_forecast(model, table) / unit
    reference = get_fitted_model(name).predict(*split_at_origin(TABLE), levels=[80])
    assert (forecast - reference).abs().mean(axis=None) < 0.25 * TABLE.load.std()


@pytest.mark.parametrize("column", ["load", "heat", "sky", "meter"])
def test_a_window_that_is_constant_or_unobserved(model, column):
    window = TABLE.index.isin(TABLE.index[ORIGIN - LOOKBACK : ORIGIN])
    for value in (TABLE[column].iloc[0], np.nan):
        assert_plausible_forecast(model, TABLE.assign(**{column: TABLE[column].mask(window, value)}))


def test_a_new_category_is_forecast_with_a_range_warning(model):
    table = TABLE.assign(sky=TABLE.sky.mask(TABLE.index >= TABLE.index[ORIGIN - 2], "hail"))
    with pytest.warns(RangeWarning, match="'sky' has a category"):
        assert_plausible_forecast(model, table)


def test_the_order_of_rows_and_columns_has_no_effect(model):
    history, future = split_at_origin(TABLE)
    assert_frame_equal(model.predict(history.iloc[::-1, ::-1], future.iloc[::-1, ::-1]), model.predict(history, future))


def test_invalid_input_names_the_remedy(model):
    history, future = split_at_origin(TABLE)
    invalid_inputs = {
        "Did you mean 'meters'": (history.rename(columns={"meter": "meters"}), future),
        "DataFrame": (history.to_numpy(), future),
    }
    if model.schema_.known:  # CrossScaleNet reads no future
        invalid_inputs["Pass future="] = history, None
        invalid_inputs[f"the {HORIZON} rows"] = history, future[:-1]
        invalid_inputs["future has no row at"] = history, TABLE[ORIGIN + 1 :]
        invalid_inputs["'heat'"] = history, future.drop(columns="heat")
    for message, arguments in invalid_inputs.items():
        with pytest.raises(cs.InputError, match=message):
            model.predict(*arguments)
    for levels in ([0], [100], [np.nan], ["80"], "80", [True]):
        with pytest.raises(cs.InputError, match="levels must be"):
            model.predict(history, future, levels=levels)
    with pytest.raises(cs.InputError, match="stride"):
        model.backtest(TABLE, stride=0)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"known": ["heat", "load"]}, "never known ahead"),
        ({"target": "laod"}, "Did you mean 'load'"),
        ({"lookback": 0}, "lookback must be"),
        ({"horizon": 2.5}, "horizon must be"),
        ({"horizon": 10**9}, "horizon must be"),
        ({"seed": None}, "seed must be"),
        ({"device": "tpu"}, "device must be"),
        ({"progress": "yes"}, "progress must be"),
    ],
)
def test_invalid_parameters_name_the_remedy(name, parameters, message):
    with pytest.raises(cs.InputError, match=message):
        make_small_estimator(name, **parameters).fit(TRAIN)


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_a_network_needs_more_rows_than_its_lookback(name):
    with pytest.raises(cs.InputError, match="Too few rows"):
        make_small_estimator(name, lookback=480).fit(TRAIN)


def test_a_misspelled_concept_gets_a_suggestion(model):
    concept = model.concepts_["name"].iloc[0] if hasattr(model, "concepts_") else None
    with pytest.raises(cs.InputError, match="Did you mean" if concept else "no concepts"):
        model.predict(*split_at_origin(TABLE), set_concepts={f"{concept}x": 1.0})


# No leak, and no side effect


def get_global_state():
    flags = torch.get_default_dtype(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return flags, generators, torch.get_num_threads(), torch.get_float32_matmul_precision(), np.geterr()


def test_fit_is_deterministic_ignores_later_rows_and_has_no_side_effects(name, tmp_path):
    table = TABLE.copy()
    table.iloc[ORIGIN:, :2] = 1e6  # the slices below are views of this table
    original = table.copy()
    state = get_global_state()
    model = make_small_estimator(name).fit(table[:480], table[480:600])
    model.predict(*split_at_origin(table, 590), levels=[80])
    model.explain(*split_at_origin(table, 590))
    model.backtest(table, stride=50)
    assert read_saved_state(model, tmp_path) == read_saved_state(get_fitted_model(name), tmp_path)
    cs.load(tmp_path / "model.safetensors")
    assert_frame_equal(table, original)
    assert get_global_state() == state and table.attrs == original.attrs


def test_validation_rows_set_no_scale_and_no_concept(name, tmp_path):
    shifted = VALIDATION.assign(load=VALIDATION.load * 9, heat=VALIDATION.heat - 40, sky="hail")
    model = make_small_estimator(name).fit(TRAIN, shifted)
    assert model.schema_ == get_fitted_model(name).schema_
    if name in NETWORK_NAMES:
        assert model.history_.train_loss[0] == get_fitted_model(name).history_.train_loss[0]
    if hasattr(model, "concepts_"):
        assert_frame_equal(model.concepts_, get_fitted_model(name).concepts_)


def test_float64_default_dtype_is_supported(name):
    torch.set_default_dtype(torch.float64)
    try:
        model = make_small_estimator(name).fit(TRAIN)
        assert_plausible_forecast(model, TABLE)
        assert (
            np.isfinite(model.explain(*split_at_origin(TABLE)).base).all()
            and torch.get_default_dtype() == torch.float64
        )
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_model_can_be_pickled(model):
    assert_frame_equal(
        pickle.loads(pickle.dumps(model)).predict(*split_at_origin(TABLE)), model.predict(*split_at_origin(TABLE))
    )


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_the_seed_changes_the_forecast(name):
    expected = make_small_estimator(name, seed=1).fit(TRAIN, VALIDATION)
    assert not expected.predict(*split_at_origin(TABLE)).equals(get_fitted_model(name).predict(*split_at_origin(TABLE)))


def make_incomplete_table(seed, known_start):
    "The table, with runs of missing values in every column, but none in the known columns from row `known_start` on."
    draws = np.random.default_rng(seed).random((len(TABLE) // 4, TABLE.shape[1])).repeat(4, axis=0)
    draws[known_start:, TABLE.columns.isin(KNOWN)] = 1
    return TABLE.ffill().mask(draws < 0.3)


@settings(max_examples=8)
@given(origin=st.integers(LOOKBACK, len(TABLE) - HORIZON), seed=st.integers(0, 99), corrupt_value=st.floats(width=32))
def test_nothing_after_the_origin_is_read_but_the_known_columns(name, origin, seed, corrupt_value):
    model = get_fitted_model(name)
    table = make_incomplete_table(seed, origin)
    changed = table.copy()
    changed.loc[table.index[origin] :, ["load", "meter"]] = corrupt_value
    changed.loc[table.index[origin + HORIZON :], "heat"] = corrupt_value
    if name in NETWORK_NAMES:
        changed.loc[table.index[: origin - LOOKBACK], ["load", "heat", "meter"]] = corrupt_value
    expected = model.predict(table[:origin], table[origin : origin + HORIZON][KNOWN], levels=[80])
    assert_frame_equal(model.predict(changed[:origin], changed[origin:], levels=[80]), expected, check_exact=True)
    rows = model.backtest(changed, start=table.index[origin], stride=100, levels=[80])
    assert_close(rows.iloc[:HORIZON, -3:], expected)


@settings(max_examples=4)
@given(seed=st.integers(0, 99), stride=st.integers(1, 9), chunk_size=st.integers(1, 6))
def test_a_backtest_equals_predict_for_any_chunk_size(name, seed, stride, chunk_size):
    model = get_fitted_model(name)
    table = make_incomplete_table(seed, ORIGIN)[: ORIGIN + HORIZON + 4 * stride]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(type(model), "get_chunk_size", lambda _: chunk_size)
        rows = model.backtest(table, start=table.index[ORIGIN], stride=stride, levels=[80])
    forecasts = [model.predict(*split_at_origin(table, ORIGIN + step * stride), levels=[80]) for step in range(5)]
    assert_close(rows.iloc[:, -3:], pd.concat(forecasts))


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_fit_leaves_the_estimator_unchanged(name, exception_type, monkeypatch, tmp_path):
    before = read_saved_state(get_fitted_model(name), tmp_path)
    loaded = cs.load(tmp_path / "model.safetensors")
    unfitted = make_small_estimator(name)
    compute_schedule = training.TrainingConfig.compute_schedule

    def raise_at_second_step(config, step, validation_count=0):
        if step == 2:
            raise exception_type
        return compute_schedule(config, step, validation_count)

    monkeypatch.setattr(training.TrainingConfig, "compute_schedule", raise_at_second_step)
    monkeypatch.setattr("conceptscale.forecasters.model_selection.fit_calibration", Mock(side_effect=exception_type))
    state = get_global_state()
    for attempt in (loaded.fit, loaded.refit, unfitted.fit):
        with pytest.raises(exception_type):
            attempt(TABLE[100:].assign(load=TABLE.load * 2))
    assert (
        read_saved_state(loaded, tmp_path) == before
        and vars(unfitted) == vars(make_small_estimator(name))
        and get_global_state() == state
    )


def test_refit_learns_from_the_newest_rows_and_leaves_the_model_unchanged(model, tmp_path):
    before = read_saved_state(model, tmp_path)
    table = TABLE.assign(load=TABLE.load.where(TABLE.index < TABLE.index[-20], 150))
    refitted = model.refit(table)
    assert read_saved_state(model, tmp_path) == before and refitted.schema_.high[0] == 150
    after = read_saved_state(refitted, tmp_path)
    assert after[0]["calibration"] == before[0]["calibration"]
    assert (after[0].get("ensemble"), after[1]) != (before[0].get("ensemble"), before[1])
    assert refitted.history_.validation_error.isna().all()
    assert_frame_equal(
        cs.load(tmp_path / "model.safetensors").predict(*split_at_origin(table)),
        refitted.predict(*split_at_origin(table)),
    )


# Intervals and input checks


def test_intervals_are_nested_and_cover(model):
    rows = model.backtest(TABLE, start=TABLE.index[ORIGIN], levels=[99.5, 80, 5, 80]).dropna()
    names = ["-lo-99.5", "-lo-80", "-lo-5", "", "-hi-5", "-hi-80", "-hi-99.5"]
    bounds = rows[[f"forecast{suffix}" for suffix in names]].to_numpy()
    assert rows.shape[1] == 11 and (np.diff(bounds) >= 0).all() and (bounds >= 0).all()
    assert 0.65 < rows.actual.between(rows["forecast-lo-80"], rows["forecast-hi-80"]).mean() < 0.93


def test_a_target_that_was_never_negative_stays_so(model):
    table = TABLE.assign(load=np.linspace(60, 0, len(TABLE)) ** 2 / 3600, heat=-200.0)
    assert (model.backtest(table, stride=20, levels=[99]).filter(like="forecast") >= 0).all(axis=None)


def test_inputs_outside_the_training_range_are_named(model):
    history, future = split_at_origin(TABLE, 300)
    assert model.cautions(history, future.assign(load=1e9)).empty
    assert model.predict(history, future).attrs["cautions"] == []
    extreme_inputs = split_at_origin(TABLE.assign(heat=80.0), 300)
    with pytest.warns(RangeWarning, match="'heat' reaches 80, outside its training range"):
        forecast = model.predict(*extreme_inputs)
    cautions = model.cautions(*extreme_inputs)
    rows_read = LOOKBACK * (type(model).__name__ in NETWORK_NAMES) + HORIZON * bool(model.schema_.known)
    assert cautions[["column", "rows"]].to_numpy().tolist() == [["heat", rows_read]]
    assert forecast.attrs["cautions"] == list(cautions.message)


@pytest.mark.parametrize(
    "name", [name for name in SMALL_PARAMETERS if name != "CrossScaleNet"]
)  # which reads no future
def test_a_known_column_that_leaks_the_target_causes_a_warning(name):
    table = TRAIN.assign(billed=0.8 * TRAIN.load + TRAIN.meter / 10)
    with pytest.warns(LeakWarning, match="'billed'") as caught:
        model = make_small_estimator(name, known=[*KNOWN, "billed"]).fit(table)
    assert str(caught[0].message) in model.notes_


# Many series


@cache
def fit_mixed_scale_panel(name):
    shops = [make_shop(label, size, 400 + 60 * seed, seed) for seed, (label, size) in enumerate(SERIES_SCALES.items())]
    table = pd.concat([*shops, make_shop("too short", 1, 10, 9)]).sample(frac=1, random_state=0)
    budget = {"ConceptTS": {"steps": 120}}.get(name, {})  # after 40 steps, its error varies twofold by seed
    return make_small_estimator(name, series="shop", **budget).fit(table)


def test_series_of_any_scale_are_forecast_in_their_own_units(name):
    sizes = SERIES_SCALES | {"unseen": 200}
    table = pd.concat([make_shop(label, size, 300, 10 + seed) for seed, (label, size) in enumerate(sizes.items())])
    rows = fit_mixed_scale_panel(name).backtest(table, table.index[LOOKBACK], stride=3, levels=[80]).dropna()
    assert ("too short" in str(fit_mixed_scale_panel(name).notes_)) == (name in NETWORK_NAMES)
    assert set(rows.shop) == set(sizes)
    for label, series_rows in rows.groupby("shop"):
        assert (series_rows.forecast - series_rows.actual).abs().mean() < TABLE.load.std() * sizes[label], label
        assert (
            0.6 < series_rows.actual.between(series_rows["forecast-lo-80"], series_rows["forecast-hi-80"]).mean() < 0.95
        ), label


def test_an_interval_grows_in_proportion_to_its_series():
    model = fit_mixed_scale_panel("ConceptForecaster")
    labels = ["load", "load-lo-80", "load-hi-80"]
    actual, scaled = (
        model.predict(*split_at_origin(make_shop("new", size, 200, 5), 100), levels=[80]) for size in (1, 1000)
    )
    np.testing.assert_allclose(scaled[labels], 1000 * actual[labels], rtol=1e-4)


@pytest.mark.parametrize("name", ["ConceptTS", "CrossScaleNet", "SaliencyForecaster"])
def test_an_unseen_series_of_any_scale_is_forecast_and_explained(name):
    sizes = {"tiny": 1e-6, "huge": 1e5}
    table = pd.concat([make_shop(label, size, 300, 7) for label, size in sizes.items()])
    rows = fit_mixed_scale_panel(name).backtest(table, table.index[LOOKBACK], stride=3).dropna()
    errors = (rows.forecast - rows.actual).abs().groupby(rows.shop).mean() / pd.Series(sizes)
    assert errors.max() < 0.6 * TABLE.load.std() and errors.max() < 1.2 * errors.min()
    inputs = split_at_origin(make_shop("tiny", 1e-3, 200, 5), 100)
    explanation = fit_mixed_scale_panel(name).explain(*inputs)
    np.testing.assert_allclose(
        explanation.base + explanation.contributions.sum(axis=1),
        fit_mixed_scale_panel(name).predict(*inputs).load,
        rtol=1e-6,
    )


@cache
def fit_equal_scale_panel(name):
    shops = [make_shop(label, 1, 400, seed) for seed, label in enumerate("abc")]
    return make_small_estimator(name, series="shop").fit(pd.concat(shops))


@pytest.mark.parametrize("size", [1e-6, 0.3, 3, 1e4])
def test_a_new_scale_is_forecast_after_training_on_one_scale(name, size, tmp_path):
    fit_equal_scale_panel(name).save(path := tmp_path / "model.safetensors")
    model = cs.load(path)
    inputs = split_at_origin(make_shop("new", size, 200, 5), 100)
    tables = [make_shop("new", scale, 300, 7) for scale in (1, size)]
    reference, rescaled = (model.backtest(table, table.index[LOOKBACK], stride=3).dropna() for table in tables)
    assert (rescaled.forecast - rescaled.actual).abs().mean() / size < 2.2 * (
        reference.forecast - reference.actual
    ).abs().mean()
    explanation = model.explain(*inputs)
    np.testing.assert_allclose(
        explanation.base + explanation.contributions.sum(axis=1), model.predict(*inputs).load, rtol=1e-6
    )


def test_a_training_scale_is_not_rescaled(tmp_path):
    model = fit_equal_scale_panel("SaliencyForecaster")
    table = make_shop("a", 1, 350, 0)
    model.save(path := tmp_path / "model.safetensors")
    description, weights = read_model(path)
    write_model(path, json.loads(description) | {"lookbacks": [[], [], []]}, weights)
    start = table.index[LOOKBACK]
    assert_frame_equal(model.backtest(table, start), cs.load(path).backtest(table, start), rtol=1e-4)


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_a_new_series_that_has_an_atypical_mean_is_reported(name):
    model = fit_equal_scale_panel(name)
    table = make_shop("new", 1, 200, 5)
    assert model.cautions(*split_at_origin(table, 100)).empty
    low = table.assign(load=model.schema_.low[0] + 0.1 * table.load)
    (message,) = model.cautions(*split_at_origin(low, 100)).message
    assert message.startswith("'load' of series 'new' averages")


@pytest.mark.parametrize("name", ["ConceptTS", "CrossScaleNet"])
def test_a_constant_series_among_others_stays_constant(name):
    table = pd.concat(
        [make_shop("open", 1, 200, 0), make_shop("large", 100, 200, 1), make_shop("flat", 1, 200, 2).assign(load=3.0)]
    )
    forecast = make_small_estimator(name, series="shop", known=None).fit(table).predict(table)
    np.testing.assert_allclose(forecast.load[forecast.shop == "flat"], 3)


def test_each_series_gets_its_own_block_at_its_own_origin(name, tmp_path):
    model = fit_mixed_scale_panel(name)
    parts = [
        split_at_origin(make_shop("large", 1000, 200, 5), 100),
        split_at_origin(make_shop("unseen", 5, 200, 6), 157),
    ]
    history, future = (pd.concat(side) for side in zip(*parts, strict=True))
    combined = model.predict(history, future, levels=[80])
    assert list(combined.columns) == ["shop", "load", "load-lo-80", "load-hi-80"]
    assert combined.index.equals(future.index) and list(combined.shop) == list(future.shop)
    for label, part in zip(("large", "unseen"), parts, strict=True):
        assert_close(combined[combined.shop == label].iloc[:, 1:], model.predict(*part, levels=[80]).iloc[:, 1:])
    model.save(tmp_path / "model")
    assert_frame_equal(cs.load(tmp_path / "model").predict(history, future, levels=[80]), combined)


def test_the_long_format_is_accepted(name):
    table = pd.concat([make_shop(number, 1, 150, number) for number in (7, 8)]).rename_axis("ds").reset_index()
    table = table.rename(columns={"shop": "unique_id", "load": "y"})[["unique_id", "ds", "y"]]
    forecast = make_small_estimator(name, target="y", known=None, series="unique_id").fit(table).predict(table)
    assert list(forecast.unique_id) == [7] * HORIZON + [8] * HORIZON and forecast.y.between(0, 150).all()
    assert forecast.index[0] == table.ds.max() + pd.Timedelta("1h")


# Saving


def test_a_loaded_model_equals_the_saved_one(model, tmp_path):
    content = read_saved_state(model, tmp_path)
    loaded = cs.load(tmp_path / "model.safetensors")
    assert (
        type(loaded) is type(model) and loaded.notes_ == model.notes_ and read_saved_state(loaded, tmp_path) == content
    )
    assert_frame_equal(loaded.history_, model.history_)
    history, future = split_at_origin(TABLE)
    assert_frame_equal(loaded.predict(history, future, [80]), model.predict(history, future, [80]), check_exact=True)
    assert_frame_equal(loaded.explain(history, future).contributions, model.explain(history, future).contributions)
    assert_frame_equal(loaded.refit(TRAIN).predict(history, future), model.refit(TRAIN).predict(history, future))


@pytest.mark.parametrize("name", NETWORK_NAMES)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_model_from_a_gpu_forecasts_the_same_on_a_cpu(name, tmp_path):
    state = torch.cuda.get_rng_state()
    model = make_small_estimator(name, device="cuda").fit(TRAIN)
    model.save(tmp_path / "model")
    loaded = cs.load(tmp_path / "model", device="cpu")
    assert next(model.network_.parameters()).is_cuda and torch.equal(torch.cuda.get_rng_state(), state)
    np.testing.assert_allclose(
        loaded.predict(*split_at_origin(TABLE)), model.predict(*split_at_origin(TABLE)), rtol=2e-3
    )
