"""Fit mlforecast's recursive LightGBM on one thread, and forecast. `benchmarks.speed` runs this in its own environment.

python mlforecast_peer.py DIRECTORY FREQUENCY SEASON

DIRECTORY holds history.parquet and future.parquet, with `unique_id`, `ds` and the known columns, and `y` in the first.
FREQUENCY is "D", or 1 for a `ds` of row numbers. This writes forecast.parquet and times.json there.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from lightgbm import LGBMRegressor
from mlforecast import MLForecast  # type: ignore[import-not-found]
from mlforecast.lag_transforms import RollingMean  # type: ignore[import-not-found]
from mlforecast.target_transforms import LocalStandardScaler  # type: ignore[import-not-found]

DAYS_PER_WEEK = 7


def build_model(frequency: str, season: int) -> MLForecast:
    "Return the model with the settings that the suite's LightGBM baseline has for days, or for shorter steps."
    is_daily = frequency == "D"
    return MLForecast(
        {"forecast": LGBMRegressor(n_estimators=300, learning_rate=0.05, min_child_samples=10, verbose=-1, n_jobs=1)},
        freq=frequency if is_daily else int(frequency),
        lags=range(1, season + 1) if is_daily else [1, 2, 3, season, 2 * season, DAYS_PER_WEEK * season],
        lag_transforms={1: [RollingMean(season, min_samples=1)]},
        date_features=["dayofweek", "dayofyear"] if is_daily else [],
        target_transforms=[LocalStandardScaler()],
    )


def read_clocks() -> tuple[float, float]:
    "Return the wall clock and the CPU clock, in seconds."
    return time.perf_counter(), time.process_time()


def write_forecast(directory: Path, frequency: str, season: int) -> None:
    "Write the forecast, and the clocks before `fit`, after it and after `predict`."
    history = pd.read_parquet(directory / "history.parquet")
    future = pd.read_parquet(directory / "future.parquet")
    horizon = len(future) // future["unique_id"].nunique()
    model = build_model(frequency, season)
    clocks = [read_clocks()]
    model.fit(history, static_features=[], dropna=False)
    clocks.append(read_clocks())
    forecast = model.predict(horizon, new_df=history, X_df=future if future.shape[1] > 2 else None)
    clocks.append(read_clocks())
    future.merge(forecast, how="left").to_parquet(directory / "forecast.parquet")
    (directory / "times.json").write_text(json.dumps(clocks), encoding="utf-8")


if __name__ == "__main__":
    write_forecast(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
