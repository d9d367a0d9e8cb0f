"""Windows, splits and batches: no leakage, and equal values from every code path."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conceptscale.data.batches import Batches
from conceptscale.data.grid import choose_default_window
from conceptscale.data.schema import Schema, parse_frame
from conceptscale.data.windows import (
    fit_schema_with_holdout,
    interpolate_missing,
    make_backtest_windows,
    make_forecast_windows,
    make_joint_windows,
    make_training_windows,
    make_windows_from_rows,
    split_by_time,
)
from conceptscale.errors import InputError

LOOKBACK = 8
HORIZON = 4
OFFSETS = np.arange(-LOOKBACK, HORIZON)[None]
incomplete_tables = st.builds(
    lambda *arguments: make_table(*arguments),
    st.integers(0, 9_999),
    st.sampled_from([0, 0.2, 0.6, 0.9]),
    st.sampled_from(["h", "D", "B", "ME"]),
    st.sampled_from([None, "Europe/Berlin"]),
)


def make_table(seed=0, missing_fraction=0.0, freq="h", tz=None, rows=60):
    generator = np.random.default_rng(seed)
    times = pd.date_range("2024-10-25", periods=rows, freq=freq, tz=tz)
    table = pd.DataFrame(generator.normal(size=(rows, 3)), times, ["load", "heat", "wind"])
    table["sky"] = generator.choice(["clear", "rain"], rows)
    is_missing = generator.random(table.shape) < missing_fraction
    is_missing[:2] = False
    return table.mask(is_missing)


def make_shops(**lengths):
    return pd.concat(make_table(rows, 0.2, rows=rows).assign(shop=name) for name, rows in lengths.items())


def fit_table_schema(table, **roles):
    return Schema.fit(table, "load", known=["heat", "sky"], past="wind", **roles)


def make_holdout_windows(table, lookback=LOOKBACK, horizon=HORIZON, **roles):
    parsed = parse_frame(table, "load", known=["heat", "sky"], past="wind", **roles)
    schema, train, validation = fit_schema_with_holdout(parsed, lookback, horizon)
    return make_windows_from_rows(train, validation, schema, lookback, horizon)


def read_all_channels(windows):
    return np.stack(
        [windows.read_channel(channel, OFFSETS) for channel in range(len(windows.schema.channels))], axis=-1
    )


def get_origin_times(windows):
    return windows.get_timestamps(np.array([0]))


@given(incomplete_tables)
def test_missing_values_are_imputed_from_inside_the_window(table):
    schema = fit_table_schema(table)
    windows = make_backtest_windows(table, schema, LOOKBACK, HORIZON, stride=5)
    for origin, values in zip(windows.origins, read_all_channels(windows), strict=True):
        for column, rows in [("load", LOOKBACK), ("heat", LOOKBACK + HORIZON)]:
            expected = table[column].iloc[origin - LOOKBACK :][:rows]
            channel = schema.get_channel_index(column)
            fill_value = [*expected[:LOOKBACK].dropna(), table[column].median()][0]
            np.testing.assert_allclose(values[:rows, channel], expected.ffill().fillna(fill_value))


@given(incomplete_tables, st.integers(LOOKBACK, 60 - HORIZON), st.sampled_from([np.nan, 77.0]))
def test_nothing_outside_a_window_changes_it(table, origin, value):
    schema = fit_table_schema(table)
    changed = table.copy()
    changed.iloc[: origin - LOOKBACK, :3] = changed.iloc[origin + HORIZON :, :3] = changed.iloc[origin:, [0, 2]] = value
    original, modified = (
        make_backtest_windows(rows, schema, LOOKBACK, HORIZON)[origin - LOOKBACK] for rows in (table, changed)
    )
    np.testing.assert_array_equal(read_all_channels(original), read_all_channels(modified))
    extreme_offsets = np.array([[-1_000, 1_000]])
    np.testing.assert_array_equal(
        [original.read_channel(0, extreme_offsets), original.read_channel(1, extreme_offsets)],
        [modified.read_channel(0, extreme_offsets), modified.read_channel(1, extreme_offsets)],
    )
    assert torch.equal(Batches(original)[:].past, Batches(modified)[:].past)


@given(incomplete_tables, st.sets(st.integers(2, 55), max_size=15), st.booleans())
def test_forecast_windows_equal_backtest_windows(table, absent, shuffle):
    schema = fit_table_schema(table)
    future = table.copy()
    future.iloc[sorted(absent)] = np.nan
    table = table.drop(table.index[sorted(absent)]).sample(frac=1, random_state=0)
    table = table if shuffle else table.sort_index()
    backtest = make_backtest_windows(table, schema, LOOKBACK, HORIZON)
    for index in range(0, len(backtest), 6):
        origin = backtest.origins[index]
        if origin - 1 not in absent:
            history = table[table.index < future.index[origin]]
            forecast = make_forecast_windows(history, future[origin:], schema, LOOKBACK, HORIZON)
            np.testing.assert_array_equal(read_all_channels(forecast), read_all_channels(backtest[index]))
            assert (
                forecast.get_timestamps().equals(backtest[index].get_timestamps())
                and np.isnan(forecast.get_actuals()).all()
            )
            assert Batches(forecast)[:].clock == Batches(backtest[index])[:].clock


@given(incomplete_tables, st.sampled_from([(0, 1), (1e10, 1), (0, 1e-10)]), st.integers(0, 30))
def test_batches_equal_read_channel(table, units, skip):
    table = table.assign(load=units[0] + units[1] * table["load"])
    table = pd.concat([table.assign(shop="a"), table[20:].assign(shop="b")])
    schema = fit_table_schema(table, series="shop")
    windows = make_backtest_windows(table, schema, LOOKBACK, HORIZON)[skip:]
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(skip))
    batch = Batches(windows)[order]
    windows = windows[order.numpy()]
    expected = ((read_all_channels(windows) - schema.center) / schema.scale).astype(np.float32)
    np.testing.assert_array_equal(batch.past, expected[:, :LOOKBACK])
    np.testing.assert_array_equal(batch.future, expected[:, LOOKBACK:, schema.known_channels])
    np.testing.assert_array_equal(
        batch.target, np.float32((windows.get_actuals() - schema.center[0]) / schema.scale[0])
    )
    assert batch.past.isfinite().all() and batch.future.isfinite().all()


def test_batches_of_many_targets_and_no_known_column():
    table = make_table(missing_fraction=0.3)
    schema = Schema.fit(table, ["wind", "load"])
    batch = Batches(make_backtest_windows(table, schema, LOOKBACK, HORIZON))[torch.arange(3)]
    assert [tuple(part.shape) for part in batch] == [(3, 8, 5), (3, 4, 0), (3, 4, 2), (3,)]
    restored = batch.target[0].numpy() * schema.scale[:2] + schema.center[:2]
    np.testing.assert_allclose(restored, table[["wind", "load"]][8:12], atol=1e-6)


def test_offsets_may_differ_by_window():
    table = make_table(missing_fraction=0.4)
    windows = make_backtest_windows(table, fit_table_schema(table), LOOKBACK, HORIZON)
    offsets = np.random.default_rng(0).integers(-LOOKBACK, HORIZON, (len(windows), 2, 3))
    expected = read_all_channels(windows)[np.arange(len(windows))[:, None, None], offsets + LOOKBACK, 1]
    np.testing.assert_array_equal(windows.read_channel(1, offsets), expected)
    np.testing.assert_array_equal(np.concatenate([chunk.origins for chunk in windows.iter_chunks(7)]), windows.origins)


@given(st.integers(0, 999), st.sampled_from([0, 0.5]), st.integers(0, 3))
def test_training_and_validation_windows_are_the_observed_backtest_windows(seed, missing_fraction, skipped):
    table = make_table(seed, missing_fraction)
    train = table[:40]
    validation = table[40 + skipped :]
    schema = fit_table_schema(train)
    train_windows, validation_windows = make_training_windows(train, validation, schema, LOOKBACK, HORIZON)
    assert len(train_windows.panel.values) == 40
    all_windows = make_backtest_windows(pd.concat([train, validation]), schema, LOOKBACK, HORIZON)
    is_observed = ~np.isnan(all_windows.panel.values[all_windows.origins[:, None] + OFFSETS, 0])
    usable = is_observed[:, :LOOKBACK].any(axis=1) & is_observed[:, LOOKBACK:].any(axis=1)
    for part, inside in [
        (train_windows, all_windows.origins + HORIZON <= 40),
        (validation_windows, all_windows.origins >= 40 + skipped),
    ]:
        assert part.get_timestamps().equals(all_windows[usable & inside].get_timestamps())
        np.testing.assert_array_equal(read_all_channels(part), read_all_channels(all_windows[usable & inside]))


@pytest.mark.parametrize(
    ("train", "validation", "message"),
    [
        (slice(40), slice(32, None), "validation must follow train"),
        (slice(20, None), slice(20), "validation must follow train"),
        (slice(40), slice(40, 43), "3 validation rows.*horizon=4"),
        (slice(11), slice(11, None), "need 12 rows, and there are 11"),
    ],
)
def test_rows_that_cannot_be_fitted(train, validation, message):
    table = make_table()
    with pytest.raises(InputError, match=message):
        make_training_windows(table[train], table[validation], fit_table_schema(table), LOOKBACK, HORIZON)


@pytest.mark.parametrize(
    ("history", "future", "message"),
    [
        (slice(40), lambda table: None, "Pass future=.*'heat', 'sky'.*2024-10-26 16:00"),
        (slice(40), lambda table: table[40:43], "no row at 2024-10-26 19:00"),
        (slice(40), lambda table: table[41:], "no row at 2024-10-26 16:00"),
        (slice(40), lambda table: table[39:43], "no row at 2024-10-26 19:00"),
        (slice(40), lambda table: table.iloc[[40, 50, 51, 52]], "no row at 2024-10-26 17:00"),
        (slice(40), lambda table: table[40:].shift(freq="30min"), "no row at 2024-10-26 16:00"),
        (slice(40), lambda table: table[40:].drop(columns="heat"), "future has no column 'heat'"),
    ],
)
def test_history_and_future_that_cannot_be_used(history, future, message):
    table = make_table()
    with pytest.raises(InputError, match=message):
        make_forecast_windows(table[history], future(table), fit_table_schema(table), LOOKBACK, HORIZON)


def test_only_the_lookback_and_the_known_horizon_are_read():
    table = make_table(rows=200)
    schema = fit_table_schema(table)
    expected = make_forecast_windows(table[182:190], table[190:194][["heat", "sky"]], schema, LOOKBACK, HORIZON)
    history = pd.concat([table[:5].assign(load=0), table[:190]]).assign(extra="x").iloc[:, ::-1]
    future = pd.concat([table.assign(load="1,5"), table.assign(load="2,5")]).assign(wind=np.inf)
    for rows in (history, history.sort_index(), pd.concat([table[:190]] * 6).sort_index()):
        np.testing.assert_array_equal(
            make_forecast_windows(rows, future, schema, LOOKBACK, HORIZON).panel.values, expected.panel.values
        )


def test_backtest_start_and_stride():
    table = make_table(tz="Europe/Berlin")
    schema = fit_table_schema(table)
    for start in (table.index[30], table.index[30].tz_convert("UTC"), "2024-10-26 06:00", "2024-10-26 05:10"):
        assert get_origin_times(make_backtest_windows(table, schema, LOOKBACK, HORIZON, start, 13)).equals(
            table.index[30:57:13]
        )
    errors = {table.index[7]: "7 rows before", table.index[57]: "earlier start", "soon": "start=", 30: "start must be"}
    for start, message in errors.items():
        with pytest.raises(InputError, match=message):
            make_backtest_windows(table, schema, LOOKBACK, HORIZON, start)


def test_series_of_unequal_length_are_independent():
    table = make_shops(b=40, a=60, aa_tiny=5).sample(frac=1, random_state=0)
    train_windows, validation_windows = make_holdout_windows(table, series="shop")
    assert train_windows.panel.notes == ("Left 1 series of under 12 rows out of training: 'aa_tiny'.",)
    assert validation_windows.panel.series_names == ("a", "b")
    for name, validation_count in [("a", 7), ("b", 5)]:
        rows = table[table["shop"] == name].sort_index()
        separate = make_training_windows(
            rows[:-validation_count], rows[-validation_count:], train_windows.schema, LOOKBACK, HORIZON
        )
        for combined, expected in zip((train_windows, validation_windows), separate, strict=True):
            selected = combined[combined.series == combined.panel.series_names.index(name)]
            np.testing.assert_array_equal(read_all_channels(selected), read_all_channels(expected))


@given(st.integers(0, 999), st.sampled_from([0, 0.3]))
def test_held_out_rows_do_not_affect_the_schema(seed, missing_fraction):
    table = make_table(seed, missing_fraction, rows=80)
    table.iloc[70:] = [1e6, -9999, 1e6, "hail"]
    train_windows, validation_windows = make_holdout_windows(table.sample(frac=1, random_state=seed))
    assert train_windows.schema == fit_table_schema(table[:70])
    assert len(train_windows.panel.values) == 70
    assert validation_windows.get_timestamps().min() == table.index[70]


def test_each_series_is_forecast_from_its_own_end_even_if_unseen():
    schema = fit_table_schema(make_shops(a=60, b=40), series="shop")
    history, future = split_by_time(make_shops(new=30, a=50), (0.8, 0.2), series="shop")
    windows = make_forecast_windows(history, future, schema, LOOKBACK, HORIZON)
    assert windows.panel.series_names == ("a", "new")
    assert list(get_origin_times(windows)) == list(make_table().index[[40, 24]])
    with pytest.raises(InputError, match="future has no row of series 'new'"):
        make_forecast_windows(history, future[future["shop"] == "a"], schema, LOOKBACK, HORIZON)


def test_max_history_keeps_long_histories_pads_short_ones_and_adds_new_series():
    schema = fit_table_schema(make_shops(a=60, b=40), series="shop")
    shops = {name: make_table(rows=rows).assign(shop=name) for name, rows in {"a": 54, "b": 4, "c": 24, "d": 5}.items()}
    history = pd.concat(rows[:-HORIZON] for rows in shops.values())
    future = pd.concat(rows[-HORIZON:] for rows in shops.values())
    windows = make_forecast_windows(history, future, schema, LOOKBACK, HORIZON, 30, include_new_series=True)
    assert windows.panel.series_names == tuple(shops)
    assert (windows.origins - windows.panel.bounds[:-1]).tolist() == [30, 8, 20, 8]
    assert np.add.reduceat(np.isfinite(windows.panel.values[:, 0]), windows.panel.bounds[:-1]).tolist() == [
        30,
        0,
        20,
        1,
    ]
    assert list(windows.get_timestamps()) == list(future.index)


def test_joint_windows_are_the_validation_windows_with_every_training_row():
    parsed = parse_frame(make_shops(a=60, b=40), "load", known="heat", series="shop")
    schema, train, validation = fit_schema_with_holdout(parsed, LOOKBACK, HORIZON)
    joint = make_joint_windows(train, validation, schema, LOOKBACK, HORIZON)
    _, expected = make_windows_from_rows(train, validation, schema, LOOKBACK, HORIZON)
    assert joint.panel.bounds.tolist() == [0, 60, 100]
    np.testing.assert_array_equal(read_all_channels(joint), read_all_channels(expected))


@pytest.mark.parametrize("freq", ["h", "D", "B", "W", "MS", "ME", "QS", "YS"])
@pytest.mark.parametrize("row_count", [2, 3, 24])
def test_a_table_of_a_few_rows_has_a_window(freq, row_count):
    times = pd.date_range("2024-01-01", periods=row_count + 1, freq=freq)
    table = pd.DataFrame({"y": 1.0, "shop": ["a"] * row_count + ["b"]}, times[:-1].append(times[-2:-1]))
    schema = Schema.fit(table, "y", series="shop")
    window = choose_default_window(schema.grid, row_count, horizon=12)
    assert (
        list(get_origin_times(make_forecast_windows(table, None, schema, *window, max_history=99))) == [times[-1]] * 2
    )


def test_the_long_format_with_weeks_that_end_on_different_days():
    weeks = {
        7: pd.date_range("2024-01-01", periods=40, freq="W-MON"),
        9: pd.date_range("2024-03-01", periods=30, freq="W-FRI"),
    }
    table = pd.concat(pd.DataFrame({"unique_id": name, "ds": ds[:-2], "y": 1.0}) for name, ds in weeks.items())
    schema, train, validation = fit_schema_with_holdout(parse_frame(table, "y"), 6, 2)
    assert schema.series == "unique_id" and all(make_windows_from_rows(train, validation, schema, 6, 2))
    assert list(make_forecast_windows(table, None, schema, 6, 2).get_timestamps()) == [*weeks[7][-2:], *weeks[9][-2:]]


def test_five_years_of_months():
    table = make_table(freq="MS")
    window = choose_default_window("MS", len(table))
    assert [len(part) for part in make_holdout_windows(table, *window)] == [36, 2]
    with pytest.raises(InputError, match="need 72 in a series"):
        make_holdout_windows(table, 48, 12)


def test_split_keeps_duplicate_timestamps_together():
    table = make_table(rows=10)
    parts = split_by_time(pd.concat([table, table[6:8]]))
    assert [len(part) for part in parts] == [8, 2, 2]
    with pytest.raises(InputError, match="add up to 1"):
        split_by_time(table, (70, 10, 20))


def test_interpolate_missing_imputes_every_value():
    table = pd.DataFrame({"load": [None, 1, None, 4.0], "sky": [None, "rain", None, "clear"]}, make_table(rows=4).index)
    assert interpolate_missing(table).to_dict("list") == {"load": [1, 1, 2.5, 4], "sky": ["rain"] * 3 + ["clear"]}
    assert table["load"].isna().sum() == 2
