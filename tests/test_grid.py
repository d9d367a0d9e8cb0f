"""Frequencies, time zones, misaligned timestamps, default windows and limits."""

import tracemalloc
from datetime import timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from dateutil.tz import tzlocal, tzoffset, tzutc
from hypothesis import given
from hypothesis import strategies as st

import conceptscale as cs
from conceptscale.data.alignment import align_rows
from conceptscale.data.grid import Grid, choose_default_window, format_duration, get_seasonal_periods
from conceptscale.data.panel import Panel
from conceptscale.data.schema import Schema, parse_frame
from conceptscale.data.windows import (
    fit_schema_with_holdout,
    make_backtest_windows,
    make_forecast_windows,
    make_training_windows,
    make_windows_from_rows,
)
from conceptscale.errors import InputError

FREQUENCIES = [
    *["100ms", "s", "min", "7min", "15min", "h", "90min", "6h", "D", "2D", "B", "W-SUN", "2W-WED", "4W-MON", "30D"],
    *["SMS", "SME", "MS", "ME", "BMS", "BME", "2MS", "QS", "QS-FEB", "QE", "BQE", "6MS", "YS", "YE", "YE-JUN"],
]


def make_counter_table(times):
    return pd.DataFrame({"y": np.arange(len(times), dtype=float)}, pd.DatetimeIndex(times))


def get_forecast_times(table, horizon, train=None):
    schema = Schema.fit(table if train is None else train, "y")
    return make_forecast_windows(table, None, schema, 5, horizon).get_timestamps()


@pytest.mark.parametrize("tz", [None, "America/New_York"])
@pytest.mark.parametrize("freq", FREQUENCIES)
def test_sparse_timestamps_continue_like_complete_ones(freq, tz):
    times = pd.date_range("1990-02-01", periods=130, freq=freq, tz=tz)
    table = make_counter_table(times[:120])
    sparse = table.drop(times[40:70]).drop(times[[3, 4, 11, 20, 22, 90, 101, 117]]).sample(frac=1, random_state=0)
    panel = Panel.from_frame(sparse, Schema.fit(sparse, "y"))
    assert list(panel.times) == list(times[:120])
    np.testing.assert_array_equal(panel.values[:, 0], sparse["y"].reindex(table.index))
    assert list(get_forecast_times(sparse, 10)) == list(times[120:])


@given(st.sampled_from(["10min", "h", "D", "B", "W", "MS", "ME", "QS"]), st.floats(0, 0.8), st.integers(0, 999))
def test_frequency_is_inferred_despite_random_missing_rows(freq, missing_fraction, seed):
    times = pd.date_range("1980-01-01", periods=300, freq=freq, tz="Europe/Berlin")
    grid = align_rows(pd.DataFrame(index=times[np.random.default_rng(seed).random(300) >= missing_fraction])).grid
    assert set(np.diff(grid.to_ticks(times))) == {grid.step}


@pytest.mark.parametrize("day", [15, 28, 30])
def test_a_day_of_the_month_is_kept(day):
    times = [pd.Timestamp(2015, 1, day) + pd.DateOffset(months=months) for months in range(52)]
    assert list(get_forecast_times(make_counter_table(times[:48]), 4)) == times[48:]


def test_business_days_keep_their_hour_and_skip_holidays():
    times = pd.date_range("2024-01-01 16:00", periods=65, freq="B")
    assert list(get_forecast_times(make_counter_table(times[:60].delete([10, 33])), 5)) == list(times[60:])


@pytest.mark.parametrize("freq", ["15min", "h", "D"])
@pytest.mark.parametrize("transition", ["2024-03-31", "2024-10-27"])
def test_horizon_crosses_a_daylight_saving_transition(freq, transition):
    midnight = pd.Timestamp(transition, tz="Europe/Berlin")
    history = make_counter_table(pd.date_range(end=midnight, periods=41, freq=freq)[:-1])
    assert list(get_forecast_times(history, 20)) == list(pd.date_range(midnight, periods=20, freq=freq))


def test_steps_follow_the_clock_that_the_data_follows():
    shifts = pd.date_range("2024-03-01", periods=1_000, freq="6h").tz_localize("Europe/Berlin")
    assert list(get_forecast_times(make_counter_table(shifts[:900]), 100)) == list(shifts[900:])
    days = pd.date_range("2024-03-01", periods=260, tz="UTC").tz_convert("Europe/Berlin")
    assert list(get_forecast_times(make_counter_table(days[:200]), 60)) == list(days[200:])


def test_a_nonexistent_local_midnight():
    days = pd.date_range("2018-10-01", periods=60).tz_localize("America/Sao_Paulo", nonexistent="shift_forward")
    assert list(get_forecast_times(make_counter_table(days[:30]), 30)) == list(days[30:])
    assert list(get_forecast_times(make_counter_table(days[:50]), 10)) == list(days[50:])


@pytest.mark.parametrize("freq", ["h", "D"])
def test_history_in_another_time_zone_is_read_in_the_training_time_zone(freq):
    table = make_counter_table(pd.date_range(end="2024-10-27", periods=50, freq=freq, tz="Europe/Berlin"))
    schema = Schema.fit(table, "y")
    local_windows, converted_windows = (
        make_forecast_windows(rows, None, schema, 10, 6) for rows in (table, table.tz_convert("Asia/Kolkata"))
    )
    assert converted_windows.panel.times.equals(local_windows.panel.times)
    assert converted_windows.get_timestamps().equals(local_windows.get_timestamps().tz_convert("Asia/Kolkata"))


@pytest.mark.parametrize(
    "tz",
    [
        "UTC",
        "+05:30",
        "dateutil/Europe/Berlin",
        tzlocal(),
        tzutc(),
        tzoffset("X", 3_600),
        timezone(timedelta(hours=1), "CET"),
    ],
)
def test_any_kind_of_time_zone_can_be_saved(tz):
    table = make_counter_table(pd.date_range("2024-03-20", periods=30, tz=tz))
    schema = Schema.from_dict(Schema.fit(table, "y").to_dict())
    assert list(Panel.from_frame(table, schema).times) == list(table.index)


def test_naive_and_aware_timestamps_are_not_mixed():
    naive = make_counter_table(pd.date_range("2024-01-01", periods=30))
    with pytest.raises(InputError, match=r"tz_localize\('UTC'\)"):
        get_forecast_times(naive, 2, train=naive.tz_localize("UTC"))
    with pytest.raises(InputError, match=r"tz_localize\(None\)"):
        get_forecast_times(naive.tz_localize("UTC"), 2, train=naive)


def test_the_ambiguous_local_hour_needs_a_time_zone():
    aware = make_counter_table(pd.date_range("2024-10-25", periods=100, freq="h", tz="Europe/Berlin"))
    with pytest.raises(InputError, match=r"2024-10-27 02:00.*daylight saving ended"):
        Schema.fit(aware.tz_localize(None), "y")
    assert Panel.from_frame(aware, Schema.fit(aware, "y")).values[:, 0].tolist() == list(range(100))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_results_keep_the_resolution_of_the_index(unit):
    times = pd.date_range("2024-01-01", periods=32, freq="h", unit=unit)
    pd.testing.assert_index_equal(
        get_forecast_times(make_counter_table(times[:30]), 2), pd.DatetimeIndex(times[30:], freq=None)
    )


@pytest.mark.parametrize(("start", "freq"), [("00:00", "h"), ("00:30", "h"), ("12:00", "D"), ("00:00", "10min")])
def test_jittered_timestamps_move_onto_the_grid(start, freq):
    times = pd.date_range(f"2024-01-01 {start}", periods=200, freq=freq)
    table = make_counter_table(times + pd.to_timedelta(np.random.default_rng(0).integers(-20, 21, 200), unit="s"))
    schema = Schema.fit(table, "y")
    assert list(Panel.from_frame(table, schema).times) == list(times)
    assert any(note.startswith("Moved") for note in schema.notes)


def test_a_misaligned_row_is_dropped_with_a_note():
    table = make_counter_table(pd.date_range("2024-01-01", periods=100, freq="h"))
    misaligned = pd.DataFrame({"y": 1e6}, pd.to_datetime(["2024-01-02 10:30", "2024-01-03 10:05"]))
    schema = Schema.fit(pd.concat([table, misaligned]), "y")
    assert schema.high[0] == 99
    assert "2 rows off the grid" in schema.notes[0] and "2024-01-02 10:30" in schema.notes[0]


def test_irregular_timestamps_are_rejected():
    elapsed = pd.to_timedelta(np.random.default_rng(0).integers(1, 9_000, 200).cumsum(), unit="s")
    hours = pd.date_range("2024-01-01", periods=200, freq="h")
    for times in (hours[0] + elapsed, hours[:100].append(hours[100:] + pd.Timedelta("30min"))):
        with pytest.raises(InputError, match=r"not regularly spaced.*resample"):
            Schema.fit(make_counter_table(times), "y")


@pytest.mark.parametrize(("freq", "message"), [("30min", "off the grid"), ("D", "1 day apart")])
def test_history_at_another_frequency_is_rejected(freq, message):
    hourly, history = (
        make_counter_table(pd.date_range("2024-01-01", periods=100, freq=table_freq)) for table_freq in ("h", freq)
    )
    with pytest.raises(InputError, match=message):
        get_forecast_times(history, 2, train=hourly)


@pytest.mark.parametrize("freq", ["s", "h", "B", "MS"])
@pytest.mark.parametrize("year", [1024, 2042, 2924])
def test_a_mistyped_year_is_rejected_before_allocation(freq, year):
    valid = make_counter_table(pd.date_range("2024-01-01", periods=100, freq=freq))
    mistyped = pd.concat([valid, make_counter_table([pd.offsets.BDay().rollforward(pd.Timestamp(year, 5, 1))])])
    schema = Schema.fit(valid, "y")
    tracemalloc.start()
    for call in (lambda: Schema.fit(mistyped, "y"), lambda: make_backtest_windows(mistyped, schema, 5, 2)):
        with pytest.raises(InputError, match=rf"{year}-05.*mistyped"):
            call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_two_tables_a_century_apart_are_rejected():
    times = pd.date_range("2024-01-01", periods=100, freq="s")
    with pytest.raises(InputError, match=r"span 3,155,\d+,\d+ steps.*from 2024-01-01 00:01:39 to 2124"):
        Schema.fit(make_counter_table(times.append(times + pd.DateOffset(years=100))), "y")


def test_a_forecast_does_not_follow_a_mistyped_year():
    valid = make_counter_table(pd.date_range("2024-01-01", periods=100, freq="h"))
    with pytest.raises(InputError, match=r"2042-01-05.*mistyped"):
        get_forecast_times(pd.concat([valid, make_counter_table(["2042-01-05"])]), 2, train=valid)


def test_a_gap_of_months_in_minutes_is_accepted():
    table = make_counter_table(
        pd.date_range("2024-01-01", periods=100, freq="min").union(pd.date_range("2024-04-01", periods=100, freq="min"))
    )
    train, _ = make_training_windows(table, None, Schema.fit(table, "y"), 10, 1)
    assert len(train) == 2 * 99 - 9


@pytest.mark.parametrize("window", [(0, 1), (1, -1), (1.5, 1), ("24", 1), (True, 1), (10**9, 1), (1, 10**9)])
def test_windows_outside_the_limits_are_rejected(window):
    table = make_counter_table(pd.date_range("2024-01-01", periods=30))
    schema = Schema.fit(table, "y")
    for call in (
        lambda: choose_default_window("D", 30, *window),
        lambda: make_forecast_windows(table, None, schema, *window),
    ):
        with pytest.raises(InputError, match="must be an integer"):
            call()


def test_tables_outside_the_limits_are_rejected():
    days = pd.date_range("2024-01-01", periods=3)
    with pytest.raises(InputError, match="6,000 columns are over the limit"):
        Schema.fit(pd.DataFrame(np.zeros((3, 6_000)), days), 0)
    seconds = pd.date_range("2024-01-01", periods=100_000, freq="s")
    with pytest.raises(InputError, match="cells"):
        Schema.fit(pd.DataFrame(np.broadcast_to(0.0, (100_000, 3_000)), seconds, copy=False), 0)


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 99), ("MAX_CELLS", 199), ("MAX_CHANNELS", 1)])
def test_limits_apply_to_the_whole_table_before_it_is_aligned(limit, value, monkeypatch):
    table = make_counter_table(pd.date_range("2024-01-01", periods=100)).assign(x=np.sin(np.arange(100)))
    schema = Schema.fit(table, "y")
    monkeypatch.setattr(f"conceptscale.errors.{limit}", value)
    monkeypatch.setattr("conceptscale.data.schema.align_rows", lambda *_, **__: pytest.fail("The rows were aligned."))
    for call in (
        cs.ConceptForecaster("y").fit,
        lambda frame: Panel.from_frame(frame, schema),
        lambda frame: make_forecast_windows(frame, None, schema, 5, 2),
    ):
        with pytest.raises(InputError, match=f"over the limit of {value}"):
            call(table)


@given(st.sampled_from(FREQUENCIES), st.integers(4, 3_000), st.integers(0, 2))
def test_the_default_window_always_leaves_training_and_validation(freq, rows, given_index):
    given_window = [{}, {"horizon": max(1, rows // 4)}, {"lookback": rows // 2}][given_index]
    lookback, horizon = choose_default_window(freq, rows, **given_window)
    assert given_window.items() <= {"lookback": lookback, "horizon": horizon}.items()
    table = make_counter_table(pd.date_range("2000-01-01", periods=rows))
    schema, train, validation = fit_schema_with_holdout(parse_frame(table, "y"), lookback, horizon)
    assert all(make_windows_from_rows(train, validation, schema, lookback, horizon))


def test_seasonal_periods_durations_and_clock_steps():
    assert [get_seasonal_periods(freq) for freq in ["D", "W", "QE", "7min", "6h"]] == [[7], [52], [4], [1_440], [4, 28]]
    names = [format_duration(*step) for step in [("h", 168), ("W", 2), ("B", 1), ("QS", 2), ("MS", 24), ("ME", 3)]]
    assert names == ["7 days", "2 weeks", "1 business day", "2 quarters", "2 years", "3 months"]
    hours = pd.date_range("2024-10-26", periods=72, freq="h", tz="Europe/Berlin")
    assert (Grid("h", "Europe/Berlin", local=False).to_clock_steps(hours) % 24).tolist() == hours.hour.tolist()
    months = pd.date_range("1960-01-31", periods=200, freq="ME")
    assert (Grid("ME").to_clock_steps(months) % 12 + 1).tolist() == months.month.tolist()


@pytest.mark.parametrize(
    ("freq", "expected"),
    [
        ("min", {"hourly": 60, "daily": 1_440, "weekly": 10_080}),
        ("h", {"daily": 24, "weekly": 168}),
        ("7h", {"daily": 24 / 7, "weekly": 24}),
        ("D", {"weekly": 7, "yearly": 365.25}),
        ("B", {"weekly": 5, "yearly": 260.89}),
        ("W-MON", {"yearly": 52.18}),
        ("SMS", {"monthly": 2, "yearly": 24}),
        ("QE", {"yearly": 4}),
        ("YS", {}),
    ],
)
def test_cycles(freq, expected):
    assert list(Grid(freq).get_cycles()) == list(expected)
    assert Grid(freq).get_cycles() == pytest.approx(expected, abs=0.005)
