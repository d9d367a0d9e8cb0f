"""Learned calendars, and the rows that a forecast returns."""

import json

import numpy as np
import pandas as pd
import pytest

from conceptscale.data.alignment import align_rows
from conceptscale.data.calendars import load_calendar
from conceptscale.data.grid import choose_default_window, format_duration, get_seasonal_periods
from conceptscale.data.panel import Panel
from conceptscale.data.schema import Schema
from conceptscale.data.windows import make_forecast_windows
from conceptscale.errors import InputError


def select_times(start, end, freq, condition, tz=None):
    times = pd.date_range(start, end, freq=freq, tz=tz)
    return times[condition(times)]


def select_hours(condition, freq="h", end="2024-04-14 23:59", tz=None):
    return select_times("2024-02-05", end, freq, lambda t: condition(t.day_of_week, t.hour + t.minute / 60), tz)


def select_dates(condition, start="2019-01-01", end="2024-02-15"):
    return select_times(start, end, "D", condition)


def list_fiscal_ends(pattern, get_year_end, years=range(2014, 2025)):
    "The last day of each period. A 53rd week belongs to the last period of its year."
    offsets = pd.to_timedelta(np.cumsum(pattern)[:-1], "W")
    return pd.DatetimeIndex(
        [day for year in years for day in [*(get_year_end(year - 1) + offsets), get_year_end(year)]]
    )


def get_retail_year_end(year):
    return pd.offsets.Week(weekday=5).rollback(pd.Timestamp(year, 2, 3))


def get_iso_year_end(year):
    return pd.Timestamp.fromisocalendar(year, 1, 1) - pd.Timedelta(days=1)


def get_september_year_end(year):
    return pd.offsets.Week(weekday=5).rollback(pd.Timestamp(year, 9, 30))


def is_shop_open(day, hour):
    return (day < 6) & (hour >= 9) & (hour < 16)


CALENDARS = {
    "shop": select_hours(is_shop_open, "30min"),
    "shop across daylight saving": select_hours(is_shop_open, end="2024-04-01", tz="Europe/Paris"),
    "two-hour steps": select_hours(is_shop_open, "2h", end="2024-04-01", tz="Europe/Paris"),
    "every day": select_hours(lambda day, hour: hour >= 6),
    "lunch break": select_hours(lambda day, hour: is_shop_open(day, hour) & (hour // 1 != 12), "15min"),
    "late Thursday": select_hours(lambda day, hour: (hour >= 8) & (hour < np.array([18, 18, 18, 22, 18, 13, 11])[day])),
    "overnight": select_hours(lambda day, hour: ((day >= 3) & (hour >= 20)) | (((day + 6) % 7 >= 3) & (hour < 2))),
    "closed weekends": select_hours(lambda day, hour: day < 5),
    "exchange": select_hours(lambda day, hour: (day < 5) & (hour % 1 == 0.5) & (hour > 9) & (hour < 16), "30min"),
    "two sessions": select_hours(lambda day, hour: (day < 5) & np.isin(hour, [9.5, 10.5, 13, 14]), "30min"),
    "minutes": select_hours(is_shop_open, "min", end="2024-03-01 10:00"),
    "closed Sundays": select_dates(lambda t: t.day_of_week < 6),
    "closed Fridays and Saturdays": select_dates(lambda t: ~t.day_of_week.isin([4, 5])),
    "three weekdays": select_dates(lambda t: t.day_of_week.isin([0, 2, 4])),
    "two weekdays": select_dates(lambda t: t.day_of_week.isin([1, 4])),
    "weekends": select_dates(lambda t: t.day_of_week >= 5),
    "dekads": select_dates(lambda t: t.day.isin([1, 11, 21])),
    "dekads at 06:00": (select_dates(lambda t: t.day.isin([1, 11, 21])) + pd.Timedelta("6h")).tz_localize(
        "Europe/Rome"
    ),
    "dekad ends": select_dates(lambda t: t.day.isin([10, 20]) | t.is_month_end),
    "1st and 16th": select_dates(lambda t: t.day.isin([1, 16])),
    "pentads": select_dates(lambda t: t.day.isin([1, 6, 11, 16, 21, 26])),
    "four weeks a month": select_dates(lambda t: t.day.isin([1, 8, 15, 22])),
    "five weeks a month": select_dates(lambda t: t.day % 7 == 1),
    "first Fridays": select_dates(lambda t: (t.day <= 7) & (t.day_of_week == 4)),
    "last Sundays": select_dates(lambda t: (t.days_in_month - t.day < 7) & (t.day_of_week == 6)),
    "53 weeks": select_dates(lambda t: t.day_of_year % 7 == 1),
    "53 weeks, one new year": select_dates(lambda t: t.day_of_year % 7 == 1, start="2022-06-01"),
    "52 weeks": select_dates(lambda t: (t.day_of_year % 7 == 1) & (t.day_of_year < 365)),
    "week ends": select_dates(lambda t: (t.day_of_year % 7 == 0) | t.is_year_end),
    "split weeks": select_dates(lambda t: (t.day_of_week == 6) | t.is_year_start),
    "eight days": select_dates(lambda t: t.day_of_year % 8 == 1),
    "summer months": select_dates(lambda t: (t.day == 1) & t.month.isin(range(4, 11)), start="2016-01-01"),
    **{
        f"{pattern}": pd.Timestamp("2019-01-05") + pd.to_timedelta(np.tile(pattern, 14).cumsum(), "W")
        for pattern in [(4, 4, 5), (4, 5, 4), (5, 4, 4)]
    },
    "retail months": list_fiscal_ends([4, 5, 4] * 4, get_retail_year_end),
    "retail month starts": list_fiscal_ends([4, 5, 4] * 4, get_retail_year_end) + pd.Timedelta(days=1),
    "ISO months": list_fiscal_ends([4, 4, 5] * 4, get_iso_year_end, range(2012, 2022)),
    "thirteen periods": list_fiscal_ends([4] * 13, get_retail_year_end),
    "fiscal quarters": list_fiscal_ends([13] * 4, get_september_year_end, range(2010, 2025)),
}
HORIZON = 12


def make_table(times, **columns):
    return pd.DataFrame({"y": np.arange(len(times), dtype=float), **columns}, times)


def fit_saved_schema(table, **roles):
    return Schema.from_dict(json.loads(json.dumps(Schema.fit(table, "y", **roles).to_dict())))


def get_result(history, future=None, horizon=HORIZON, **roles):
    "The known channels at the rows that a forecast returns, and its notes."
    schema = fit_saved_schema(history, **roles)
    windows = make_forecast_windows(history, future, schema, 6, horizon)
    rows = (windows.origins[:, None] + np.arange(horizon)).ravel()
    result = pd.DataFrame(windows.panel.values[rows, schema.known_channels], windows.get_timestamps())
    result["series"] = windows.series.repeat(horizon)
    return windows.select_result_rows(result), " ".join(windows.panel.notes)


@pytest.mark.parametrize("name", CALENDARS)
def test_a_calendar_is_continued(name):
    times = CALENDARS[name]
    history = make_table(times[:-HORIZON])
    schema = fit_saved_schema(history)
    assert list(Panel.from_frame(history, schema).times) == list(history.index)
    assert list(get_result(history)[0].index) == list(times[-HORIZON:])
    assert set(np.diff(schema.grid.to_clock_steps(times))) == {1}
    periods = get_seasonal_periods(schema.grid)
    assert periods and not (np.array(periods[1:]) % periods[:-1]).any()


@pytest.mark.parametrize("name", CALENDARS)
def test_a_calendar_is_found_despite_missing_rows(name):
    times = CALENDARS[name]
    missing = np.random.default_rng(0).choice(len(times) - HORIZON - 1, len(times) // 20, replace=False)
    history = make_table(times[:-HORIZON].delete(missing)).sample(frac=1, random_state=0)
    assert list(get_result(history)[0].index) == list(times[-HORIZON:])


@pytest.mark.parametrize("freq", ["15min", "h", "6h", "D", "B", "W", "4W", "SMS", "MS", "QE"])
@pytest.mark.parametrize("row_count", [24, 60, 400])
def test_random_missing_rows_and_long_gaps_are_no_calendar(freq, row_count):
    times = pd.date_range("1990-01-01", periods=row_count, freq=freq)
    generator = np.random.default_rng(row_count)
    for missing_fraction in [0, 0, 0.05, 0.1, 0.2, 0.4]:
        is_kept = generator.random(row_count) >= missing_fraction
        is_kept[generator.integers(row_count // 2) :][: generator.integers(row_count // 3)] = False
        assert align_rows(pd.DataFrame(index=times[is_kept])).grid.calendar is None


def test_cycles_count_open_rows():
    grids = {name: align_rows(pd.DataFrame(index=times)).grid for name, times in CALENDARS.items()}
    assert grids["shop"].get_cycles() == {"daily": 14, "weekly": 84}
    assert grids["late Thursday"].get_cycles() == {"weekly": 62}
    assert grids["closed Sundays"].get_cycles() == pytest.approx({"weekly": 6, "yearly": 313.07}, abs=0.01)
    assert grids["dekads"].get_cycles() == {"monthly": 3, "yearly": 36}
    assert grids["retail months"].step_days == pytest.approx(30.44, abs=0.01)
    assert choose_default_window(grids["shop"], 10_000) == (84, 14)
    assert choose_default_window(grids["closed Sundays"], 10_000) == (48, 12)
    assert [format_duration(grids["shop"], steps) for steps in (3, 28, 84)] == ["90 minutes", "2 open days", "1 week"]
    assert [format_duration(grids["dekads"], steps) for steps in (2, 3, 72)] == ["2 periods", "1 month", "2 years"]


def test_opening_hours_with_jitter():
    times = CALENDARS["shop"]
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-30, 31, len(times)), "s")
    assert list(get_result(make_table(times + jitter)[:-84], horizon=84)[0].index) == list(times[-84:])


def test_one_exceptional_opening_is_left_out_with_a_note():
    times = CALENDARS["shop"]
    history = make_table(times[:-84].union(pd.date_range("2024-03-01 16:00", periods=4, freq="30min")))
    assert list(get_result(history, horizon=84)[0].index) == list(times[-84:])
    assert "Left out 4 rows off the grid" in str(Schema.fit(history, "y").notes)


@pytest.mark.parametrize(("end", "expected_count"), [("2023-06-30", 6), ("2023-12-22", 7)])
def test_sundays_that_are_open_only_in_december(end, expected_count):
    history = make_table(select_dates(lambda t: (t.day_of_week < 6) | (t.month == 12), end=end))
    assert Schema.fit(history, "y").calendar is None
    assert len(get_result(history, horizon=7)[0]) == expected_count


def test_each_series_keeps_its_own_closed_days():
    days = pd.date_range("2024-01-01", periods=77)
    table = pd.concat([make_table(days, shop="a"), make_table(days[days.day_of_week < 5], shop="b")])
    history = table[table.index < days[70]]
    expected = table[table.index >= days[70]]
    for future in (None, expected[["shop"]]):
        result, _ = get_result(history, future, 7, series="shop")
        assert list(result.index) == list(expected.index)
        assert result.series.tolist() == [0] * 7 + [1] * 5


def test_a_history_with_other_opening_hours_is_rejected():
    schema = fit_saved_schema(make_table(CALENDARS["shop"]))
    history = make_table(select_hours(lambda day, hour: hour >= 9, "30min"))
    with pytest.raises(InputError, match=r"09:00 to 15:30.*calendar has changed"):
        make_forecast_windows(history, None, schema, 6, 6)


@pytest.mark.parametrize("end", ["2024-03-30 22:00", "2024-10-26 22:00", "2024-11-10"])
def test_opening_hours_that_include_a_daylight_saving_transition(end):
    times = select_times("2024-01-01", "2024-11-20", "h", lambda t: (t.hour < 5) | (t.hour > 19), "Europe/Paris")
    times = times[~times.tz_localize(None).duplicated()] if end.startswith("2024-10") else times
    result, _ = get_result(make_table(times[times <= end]))
    assert len(result) >= HORIZON - 1
    assert list(result.index) == list(times[times > end][: len(result)])


@pytest.mark.parametrize("freq", ["h", "15min"])
@pytest.mark.parametrize("day", ["2024-03-31", "2024-10-27"])
@pytest.mark.parametrize("tz", ["Europe/Paris", "UTC"])
def test_a_day_of_23_or_25_hours(freq, day, tz):
    times = pd.date_range("2024-03-01", "2024-11-01", freq=freq, tz="Europe/Paris")
    table = make_table(times, x=times.hour + times.minute / 60)
    future = table.loc[day]
    horizon = pd.Timedelta("24h") // times.freq
    history = table[times < future.index[0]]
    result, _ = get_result(history, future.tz_convert(tz), horizon, known="x")
    assert list(result.index) == list(future.index)
    assert result[0].tolist() == future.x.tolist()
    assert list(get_result(history, table[day:], horizon, known="x")[0].index) == list(table[day:].index[:horizon])


@pytest.mark.parametrize("holidays", [[0], [2], [4], [3, 4], [0, 1]])
@pytest.mark.parametrize("known", [None, "x"])
def test_a_week_without_an_exchange_holiday(holidays, known):
    table = make_table(pd.date_range("2024-01-01", periods=80, freq="B"), x=np.sqrt(np.arange(80)))
    later_rows = table[60:].drop(table.index[60:][holidays])
    week = later_rows[: 5 - len(holidays)]
    for future, expected in [(week, week), (later_rows[:5], later_rows[:5]), (later_rows, week)]:
        result, notes = get_result(table[:60], future, 5, known=known, past=[])
        assert list(result.index) == list(expected.index)
        assert not known or result[0].tolist() == expected.x.tolist()
        assert f"leaves out {len(holidays)} step" in notes


def test_the_next_row_is_forecast_if_the_next_step_is_a_holiday():
    table = make_table(pd.date_range("2024-01-01", periods=80, freq="B"))
    assert list(get_result(table[:60], table[61:], horizon=1)[0].index) == [table.index[61]]


@pytest.mark.parametrize("rows", [slice(60, 63), slice(60, 67), slice(64, 74), slice(75, 80), slice(50, 60)])
def test_a_future_that_misses_the_horizon_is_rejected(rows):
    table = make_table(pd.date_range("2024-01-01", periods=80, freq="B"))
    with pytest.raises(InputError, match=r"future has no row at .* the 10 rows from 2024-03-25"):
        get_result(table[:60], table[rows], horizon=10)


def test_future_rows_at_closed_times_are_left_out():
    times = pd.date_range("2024-02-05", "2024-04-14", freq="30min")
    table = make_table(times, x=np.sqrt(np.arange(len(times))))
    open_rows = table.loc[CALENDARS["shop"]]
    result, notes = get_result(open_rows[:-84], table["2024-04-07":], 84, known="x")
    assert result[0].to_dict() == open_rows.x[-84:].to_dict()
    assert "closed in training" in notes


@pytest.mark.parametrize(
    "record",
    [
        {"step": 0, "sessions": [[0, 1]]},
        {"step": 10**6, "sessions": []},
        {"step": 10**6, "sessions": [[0, 10**12]]},
        {"step": 10**6, "sessions": [[10**7, 1], [0, 1]]},
        {"rule": "other", "keys": [1], "parameters": []},
        {"rule": "month_day", "keys": [40], "parameters": []},
    ],
)
def test_a_corrupt_calendar_is_rejected(record):
    with pytest.raises(InputError, match=r"calendar|session"):
        load_calendar(record)


def test_a_schema_without_a_calendar_has_no_key_for_it():
    assert "calendar" not in Schema.fit(make_table(pd.date_range("2024-01-01", periods=30)), "y").to_dict()
