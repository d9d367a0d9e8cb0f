"""The structural model's trend, seasonality, holidays, events and covariates, on series with a known expected value."""

import holidays
import numpy as np
import pandas as pd
import pytest
from dateutil.easter import easter
from fixtures.signals import (
    SIZES,
    add_noise,
    assert_forecast,
    compute_baseline,
    compute_seasonality,
    fit_and_predict,
    make_index,
    split_holdout,
    stack_series,
)

import conceptscale as cs

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.input_checks.RangeWarning")


def list_holiday_dates(country, name=""):
    calendar = holidays.country_holidays(country, years=range(2008, 2026), observed=not name, language="en_US")
    return pd.DatetimeIndex(sorted(day for day, label in calendar.items() if name in label))


def make_flag(row_count, rows):
    return np.isin(np.arange(row_count), np.mod(rows, row_count)).astype(int)


# Trend and seasonality


@pytest.mark.parametrize("freq", SIZES)
def test_a_trend_continues_below_zero(freq):
    index = make_index(freq)
    expected = np.linspace(300, -100, len(index)) + 30 * compute_seasonality(index)
    assert_forecast(add_noise(index, expected), expected, SIZES[freq][1], tolerance=8)


@pytest.mark.parametrize("freq", ["D", "W-MON", "MS"])
def test_a_multiplicative_seasonality_grows_with_the_level(freq):
    index = make_index(freq)
    expected = np.geomspace(100, 1000, len(index)) * (1 + 0.3 * compute_seasonality(index))
    forecast = fit_and_predict(add_noise(index, expected, 0.02 * expected), SIZES[freq][1])
    np.testing.assert_allclose(forecast.y, expected[-len(forecast) :], rtol=0.05)


@pytest.mark.parametrize(("freq", "row_count", "horizon"), [("QS", 12, 4), ("MS", 37, 12), ("W-MON", 156, 52)])
def test_a_peak_repeats_after_two_cycles(freq, row_count, horizon):
    index = make_index(freq, row_count)
    expected = 500 + 300 * np.isin(np.arange(row_count) % horizon, range(horizon // 2, horizon // 2 + horizon // 4))
    forecast = fit_and_predict(add_noise(index, expected, 8), horizon)
    assert np.abs(forecast.y - expected[-horizon:]).mean() < 25


@pytest.mark.parametrize(
    ("tz", "end", "freq"),
    [
        ("America/New_York", "2024-03-11", "h"),
        ("Australia/Sydney", "2024-04-09", "h"),
        ("Europe/London", "2024-04-01", "30min"),
    ],
)
def test_seasonality_follows_the_local_clock(tz, end, freq):
    index = pd.date_range(end=f"{end} 12:00", periods=1000, freq=freq, tz=tz)
    expected = 50 + 40 * ((index.hour >= 7) & (index.hour < 19))
    assert_forecast(add_noise(index, expected, 1), expected, 48 * (1 + (freq != "h")), tolerance=4)


@pytest.mark.parametrize(("freq", "length"), [("h", 17), ("D", 10), ("D", 28), ("W-MON", 4)])
def test_a_cycle_that_no_calendar_has_is_learned(freq, length):
    index = make_index(freq)
    expected = compute_baseline(index) + np.resize(np.random.default_rng(7).normal(0, 20, length), len(index))
    assert_forecast(add_noise(index, expected), expected, SIZES[freq][1], tolerance=10)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("weekdays", [[5, 6], [5]])
def test_a_strong_flag_does_not_hide_the_weekly_seasonality(weekdays, seed):
    index = make_index("D", 214)
    flag = (np.random.default_rng(seed).random(214) < 0.2).astype(int)
    expected = 100 + 10 * index.day_of_week.isin(weekdays) + 20 * flag
    assert_forecast(add_noise(index, expected, 1, seed, flag=flag), expected, 14, tolerance=3, known="flag")


@pytest.mark.parametrize("row_count", [800, 1460])
def test_the_trend_does_not_absorb_a_yearly_cycle_in_daily_rows(row_count):
    index = make_index("D", row_count + 90)
    expected = 1000 + 120 * np.cos(2 * np.pi * index.day_of_year.to_numpy() / 365.25)
    history = add_noise(index, expected, 30)[:-90]
    model = cs.ConceptForecaster("y", horizon=90).fit(history)
    yearly = model.explain(history).components["yearly seasonality"]
    assert np.ptp(yearly) == pytest.approx(np.ptp(expected[-90:]), rel=0.35)
    np.testing.assert_allclose(model.predict(history).y, expected[-90:], atol=35)


# Holidays and events


@pytest.mark.parametrize(
    ("country", "name", "freq", "end"),
    [
        ("CN", "Chinese New Year", "D", "2024-02-18"),
        ("TR", "Eid al-Fitr", "D", "2024-04-16"),
        ("DE-Augsburg", "Peace", "D", "2024-08-16"),
        ("FR", "Ascension", "B", "2024-05-14"),
    ],
)
def test_one_holiday_has_its_own_effect(country, name, freq, end):
    index = pd.date_range("2019-01-01", end, freq=freq)
    code, _, subdivision = country.partition("-")
    calendar = holidays.country_holidays(code, subdivision or None, range(2019, 2025), observed=False, language="en_US")
    is_holiday = np.array([name in calendar.get(day, "") for day in index])
    expected = compute_baseline(index) - 120 * is_holiday
    assert is_holiday[-10:].any()
    assert_forecast(add_noise(index, expected), expected, 10, tolerance=15, country=country)


def test_the_days_before_a_holiday_have_their_own_effect():
    index = pd.date_range("2018-01-01", "2023-11-28")
    thanksgivings = list_holiday_dates("US", "Thanksgiving")
    expected = compute_baseline(index) - 100 * index.isin(thanksgivings)
    expected += 150 * index.isin(thanksgivings + pd.Timedelta(days=1)) + 60 * index.isin(
        thanksgivings - pd.Timedelta(days=1)
    )
    assert_forecast(add_noise(index, expected), expected, 14, tolerance=15, country="US")


@pytest.mark.parametrize(
    ("country", "name", "freq", "days", "end"),
    [
        ("DE", "Easter Monday", "W-MON", (0, 6), "2024-04-22"),  # weeks labelled by their first day
        ("US", "Thanksgiving", "W-SUN", (-6, 0), "2023-12-17"),
        ("SG", "Chinese New Year", "W-SUN", (-6, 0), "2024-03-03"),
        ("ID", "Eid al-Fitr", "W-SUN", (1, 7), "2024-04-28"),  # the last week of Ramadan
    ],
)
def test_a_moving_holiday_has_an_effect_on_weekly_rows(country, name, freq, days, end):
    index = pd.date_range("2015-06-01", end, freq=freq)
    dates = list_holiday_dates(country, name)
    first_days = dates[np.diff(dates.to_numpy(), prepend=np.datetime64("2000")) > np.timedelta64(30, "D")]
    is_peak = np.any(
        [(index + pd.Timedelta(days=offset)).isin(first_days) for offset in range(days[0], days[1] + 1)], 0
    )
    expected = compute_baseline(index) + 150 * is_peak
    assert is_peak[-8:].any()
    assert_forecast(add_noise(index, expected, 5), expected, 8, tolerance=35, country=country)


def test_easter_moves_sales_between_march_and_april():
    index = pd.date_range("2005-01-01", "2024-06-01", freq="MS")
    saturdays = pd.DatetimeIndex([easter(year) for year in range(2005, 2025)]) - pd.Timedelta(days=1)
    expected = compute_baseline(index) + 60 * index.to_period().isin(saturdays.to_period("M"))
    assert_forecast(add_noise(index, expected), expected, 6, tolerance=20, country="GB")


def test_a_holiday_removes_the_working_hours_of_hourly_rows():
    index = pd.date_range("2023-01-01", "2023-12-25 23:00", freq="h")
    is_working = (index.day_of_week < 5) & ~index.normalize().isin(list_holiday_dates("US"))
    expected = 100 + 80 * is_working * np.maximum(np.sin(np.pi * (index.hour.to_numpy() - 6) / 14), 0)
    assert_forecast(add_noise(index, expected, 2), expected, 24, tolerance=15, country="US")


@pytest.mark.parametrize(
    ("freq", "offset"), [("D", "ME"), ("D", "BME"), ("B", "BME"), ("B", "BMS"), ("D", pd.offsets.SemiMonthBegin())]
)
def test_an_edge_of_the_month_has_an_effect(freq, offset):
    index = pd.date_range("2021-09-01", "2024-07-08", freq=freq)
    expected = compute_baseline(index) + 90 * index.isin(pd.date_range(index[0], index[-1], freq=offset))
    assert_forecast(add_noise(index, expected), expected, 15, tolerance=12)


def test_years_that_the_holiday_calendar_lacks_are_rejected():
    index = pd.date_range("2099-01-01", "2102-01-01")
    with pytest.raises(cs.InputError, match="2100"):
        fit_and_predict(add_noise(index, 10), 7, country="US")


def test_a_country_without_a_subdivision_gets_a_note():
    model = cs.ConceptForecaster("y", country="DE").fit(add_noise(make_index("D", 60), 100))
    assert any("DE-" in note for note in model.notes_)


@pytest.mark.parametrize("freq", SIZES)
def test_an_event_has_its_effect_at_the_next_occurrence(freq):
    index = make_index(freq)
    starts = np.array([11, 32, 57, 74, len(index) - 4])
    events = pd.DataFrame({"name": "fair", "start": index[starts], "end": index[starts + 1]})
    if freq == "h":  # an end at midnight would include that whole day
        events["end"] += pd.Timedelta(minutes=1)
    expected = compute_baseline(index) + 70 * make_flag(len(index), [*starts, *starts + 1])
    assert_forecast(add_noise(index, expected), expected, SIZES[freq][1], tolerance=12, events=events)


def test_an_event_applies_only_to_its_series():
    index = make_index("D")
    rows = {"north": [40, 200, 333, -3], "south": [90, 150, 410, -9], "west": []}
    events = pd.DataFrame([{"name": "fair", "start": index[row], "store": name} for name in rows for row in rows[name]])
    expected = {name: compute_baseline(index) + 80 * make_flag(len(index), rows[name]) for name in rows}
    table = stack_series({name: add_noise(index, expected[name], seed=seed) for seed, name in enumerate(rows)})
    for name, forecast in fit_and_predict(table, 14, events=events).groupby("store"):
        np.testing.assert_allclose(forecast.y, expected[name][-14:], atol=10)


def test_an_occurrence_that_is_added_after_fit_has_the_learned_effect():
    index = make_index("D")
    events = pd.DataFrame({"name": "fair", "start": index[[50, 170, 300, -5]]})
    expected = compute_baseline(index) + 80 * index.isin(events.start)
    history = add_noise(index, expected)[:-14]
    model = cs.ConceptForecaster("y", horizon=14, events=events[:-1]).fit(history)
    np.testing.assert_allclose(model.set_params(events=events).predict(history).y, expected[-14:], atol=10)


# Covariates


@pytest.mark.parametrize(("freq", "effect"), [("h", -60), ("B", 60), ("W-MON", -60), ("MS", 60)])
def test_a_flag_that_was_on_five_times_is_learned(freq, effect):
    index = make_index(freq)
    flag = make_flag(len(index), [9, 26, 48, 67, 85, -2])
    expected = compute_baseline(index) + effect * flag
    assert_forecast(add_noise(index, expected, flag=flag), expected, SIZES[freq][1], tolerance=10, known="flag")


@pytest.mark.parametrize(("freq", "column"), [("h", "closed"), ("B", "open"), ("W-MON", "closed")])
def test_a_closure_of_a_multiplicative_series_gives_exactly_zero(freq, column):
    index = make_index(freq)
    closed = make_flag(len(index), [30, 77, 131, 190, 222, -3])
    expected = np.geomspace(1, 4, len(index)) * compute_baseline(index) * (1 - closed)
    table = add_noise(index, expected, 0.02 * expected, closed=closed, open=1 - closed)[["y", column]]
    forecast = fit_and_predict(table, SIZES[freq][1], levels=[95], known=column)
    assert not forecast.iloc[-3].any()
    np.testing.assert_allclose(forecast.y, expected[-len(forecast) :], rtol=0.06)


def test_a_closure_is_learned_although_the_target_is_not_exactly_zero():
    index = make_index("D")
    closed = make_flag(len(index), [30, 77, 131, 290, 422, -3])
    expected = np.where(closed, 4, compute_baseline(index))
    assert_forecast(
        add_noise(index, expected, 0.02 * expected, closed=closed), expected, 14, tolerance=10, known="closed"
    )


@pytest.mark.parametrize("freq", ["h", "W-MON", "MS"])
def test_a_linear_effect_extrapolates(freq):
    index = make_index(freq)
    horizon = SIZES[freq][1]
    price = np.random.default_rng(2).uniform(10, 20, len(index))
    price[-horizon:] = 26
    expected = compute_baseline(index) + 100 - 8 * price
    assert_forecast(add_noise(index, expected, price=price), expected, horizon, tolerance=15, known="price")


@pytest.mark.parametrize("delay", [0, 3])
def test_a_u_shaped_effect_is_learned_at_its_delay(delay):
    index = make_index("D")
    temperature = np.random.default_rng(3).uniform(0, 30, len(index))
    expected = compute_baseline(index) + 5 * np.abs(np.roll(temperature, delay) - 16)
    assert_forecast(
        add_noise(index, expected, temperature=temperature), expected, 14, tolerance=14, known="temperature"
    )


@pytest.mark.parametrize("freq", ["h", "D", "W-MON"])
def test_a_leading_past_column_is_used_and_a_useless_one_is_not(freq):
    index = make_index(freq)
    orders, noise = np.random.default_rng(4).normal(size=(2, len(index)))
    expected = compute_baseline(index) + 20 * np.roll(orders, 6)
    history = add_noise(index, expected, orders=orders, noise=noise.cumsum())[:-4]
    model = cs.ConceptForecaster("y", horizon=4).fit(history)
    forecast = model.predict(history)
    np.testing.assert_allclose(forecast.y, expected[-4:], atol=8)
    pd.testing.assert_frame_equal(model.predict(history.assign(noise=0.0)), forecast)


@pytest.mark.parametrize("freq", ["h", "W-MON"])
def test_a_missing_known_value_widens_the_interval_by_its_effect(freq):
    index = make_index(freq)
    demand = np.random.default_rng(5).normal(size=len(index))
    history, future = split_holdout(add_noise(index, compute_baseline(index) + 25 * demand, demand=demand), 8)
    model = cs.ConceptForecaster("y", known="demand", horizon=8).fit(history)
    future.iloc[3] = np.nan
    forecast = model.predict(history, future, levels=[80])
    half_widths = (forecast["y-hi-80"] - forecast["y-lo-80"]).to_numpy() / 2
    assert half_widths[3] == pytest.approx(1.28 * 25, rel=0.3) and np.delete(half_widths, 3).max() < 8


def test_a_range_warning_names_a_known_column_and_not_a_continuing_trend():
    index = make_index("W-MON")
    price = np.random.default_rng(6).uniform(10, 20, len(index))
    history, future = split_holdout(add_noise(index, 5 * np.arange(len(index)) - 8 * price, price=price), 8)
    model = cs.ConceptForecaster("y", known="price", horizon=8).fit(history[:150])
    with pytest.warns(UserWarning) as records:
        model.predict(history, future)
        model.predict(history, future.assign(price=60))
    assert len(records) == 1 and "price" in str(records[0].message)


@pytest.mark.parametrize("interacts", [False, True])
def test_a_daily_panel_gets_a_decoder_only_if_its_columns_interact(interacts):
    generator = np.random.default_rng(0)
    index = pd.date_range("2022-01-01", periods=700, name="date")
    tables = []
    for store in range(10):
        sunny, promotion = generator.integers(0, 2, (2, len(index)))
        sales = 100 + 20 * sunny + 30 * promotion - 45 * interacts * sunny * promotion + generator.normal(0, 3, 700)
        tables.append(pd.DataFrame({"store": store, "y": sales, "sunny": sunny, "promotion": promotion}, index))
    model = cs.ConceptForecaster("y", ["sunny", "promotion"], series="store", horizon=7).fit(pd.concat(tables))
    assert (model.decoder_ is not None) == interacts


def test_a_decoder_has_the_same_concepts_for_every_seed_and_none_on_noise():
    generator = np.random.default_rng(0)
    index = pd.date_range("2024-01-01", periods=5400, freq="h")
    sunny, is_open, noise = generator.integers(0, 2, (3, len(index)))
    visitors = 60 + 20 * sunny + 30 * is_open - 45 * sunny * is_open + generator.normal(0, 3, len(index))
    table = pd.DataFrame({"y": visitors, "sunny": sunny, "open": is_open, "noise": noise}, index)
    models = [
        cs.ConceptForecaster("y", ["sunny", "open", "noise"], lookback=24, horizon=12, seed=seed) for seed in (0, 1)
    ]
    first, second = (model.fit(table).decoder_.concept_set.names for model in models)
    assert first == second
    assert not [name for name in first if "noise" in name]
