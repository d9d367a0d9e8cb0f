"""Seeded tables for the speed benchmarks. No setting of a model was chosen on them."""

import numpy as np
import pandas as pd

DAY_COUNT = 730
DAILY_HORIZON = 14
FIRST_DAY = "2022-01-01"
EVENTS = pd.DataFrame({"name": "clearance", "start": ["2022-01-05", "2023-01-05", "2024-01-05"]})
EVENTS["end"] = pd.to_datetime(EVENTS["start"]) + pd.Timedelta(days=3)
OPEN_ROWS_PER_DAY = 36  # quarter hours from 9:00 to 18:00
OPEN_DAYS_PER_WEEK = 6


def generate_hourly_table(row_count: int, column_count: int) -> pd.DataFrame:
    "Generate hourly covariates with a daily cycle, and a positive target that depends on up to six, one with a lag."
    rng = np.random.default_rng(0)
    times = pd.date_range("1985-01-01", periods=row_count, freq="h", name="time")
    covariates = 5 * pd.DataFrame(rng.standard_normal((row_count, column_count - 1)), times).ewm(alpha=0.08).mean()
    covariates += 0.5 * np.sin(2 * np.pi * times.hour.to_numpy()[:, None] / 24 + rng.uniform(0, 6, column_count - 1))
    effect = 0.4 * covariates[0] + 0.3 * covariates[1].shift(2, fill_value=0).abs()
    effect += 0.2 * np.tanh(covariates.loc[:, 2:5]).sum(axis=1)
    target = 50 * np.exp(effect + 0.15 * rng.standard_normal(row_count))
    return pd.concat([target.rename("y"), covariates.add_prefix("x")], axis=1).round(2)


def generate_panel(series_count: int) -> pd.DataFrame:
    "Generate `DAY_COUNT + DAILY_HORIZON` days of series with their own level, random walk and two seasonalities."
    rng = np.random.default_rng(0)
    days = np.arange(DAY_COUNT + DAILY_HORIZON)
    logs = rng.normal(0, 0.005, (series_count, len(days))).cumsum(axis=1)
    logs += rng.normal(4, 1, (series_count, 1))
    logs += rng.normal(0, 0.1, logs.shape)
    for period in (7, 365.25):
        logs += 0.2 * np.sin(2 * np.pi * days / period + rng.normal(0, 0.7, (series_count, 1)))
    columns = {
        "unique_id": pd.array([f"item {index:05}" for index in range(series_count)], "str").repeat(len(days)),
        "ds": np.tile(pd.date_range(FIRST_DAY, periods=len(days)), series_count),
        "y": np.exp(logs).round(1).ravel(),
    }
    return pd.DataFrame(columns, copy=False)


def generate_sales(series_count: int) -> pd.DataFrame:
    "Generate a panel with effects of a `price`, a `promotion`, two US holidays and `EVENTS`."
    rng = np.random.default_rng(1)
    table = generate_panel(series_count)
    table["price"] = rng.uniform(4, 6, len(table)).round(2)
    table["promotion"] = rng.binomial(1, 0.1, len(table))
    month_day = 100 * table["ds"].dt.month + table["ds"].dt.day
    factors = 5 / table["price"] * (1 + 0.3 * table["promotion"])
    factors *= (1 - 0.5 * month_day.isin([101, 1225])) * (1 + 0.4 * month_day.between(105, 108))
    return table.assign(y=(table["y"] * factors).round(1))


def generate_opening_hours(week_count: int) -> pd.DataFrame:
    "Generate one series of visits in the quarter hours from 9:00 to 18:00, Monday to Saturday."
    times = pd.date_range("2022-01-03", periods=week_count * 7 * 96, freq="15min")
    times = times[(times.hour >= 9) & (times.hour < 18) & (times.day_of_week < OPEN_DAYS_PER_WEEK)]
    rates = 40 + 25 * np.sin(np.pi * (times.hour + times.minute / 60 - 9) / 9) + 4 * times.day_of_week
    return pd.DataFrame({"unique_id": "shop", "ds": times, "y": np.random.default_rng(0).poisson(rates).astype(float)})
