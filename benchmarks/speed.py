"""Wall time, CPU time and peak memory of ConceptForecaster's features and of the commands, each beside a baseline.

python -m benchmarks.speed --fresh [--only part=panel,sales] [--only size=1000] [--report]

Run it with one worker and OMP_NUM_THREADS=1. Prophet and mlforecast run in environments of their own, through the uv
that the environment variable UV names. The part `retail` reads the directory that CONCEPTSCALE_SUITE names.
"""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any

import numpy as np
import pandas as pd

import conceptscale as cs
from benchmarks import RESULTS_DIRECTORY, speed_tables, suite
from benchmarks.timing import (
    EXECUTABLE,
    ROOT,
    Row,
    get_peer_python,
    measure_in_subprocess,
    measure_operation,
    print_ratios,
    summarize_calls,
    time_call,
    time_command,
    time_commands,
    time_operation,
)
from conceptscale.experiments.benchmarking import measure_call, run_benchmark, run_in_subprocess
from conceptscale.experiments.runner import job_function
from conceptscale.metrics import compute_mae

HOURLY_SHAPES = {"small": (1_000, 3), "year": (8_760, 4), "rows": (87_600, 4), "columns": (8_760, 40)}
SIZES: dict[str, list[str]] = {
    "startup": ["none"],
    "retail": ["us_retail"],
    "panel": ["1", "100", "1000", "10000"],  # series
    "sales": ["10", "100"],  # series
    "calendar": ["8", "80"],  # weeks
    "hourly": list(HOURLY_SHAPES),
    "concurrency": ["ConceptForecaster", "SaliencyForecaster"],
}
GRID = [{"part": part, "size": size} for part, sizes in SIZES.items() for size in sizes]
COMMAND_CALL_COUNT = 5
QUANTILES = [0.1, 0.5, 0.9]
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
BARRIER_TIMEOUT_SECONDS = 300
LIGHTGBM_FIT = {"baseline": "LightGBM fit"}
LIGHTGBM_BOTH = {"baseline": "LightGBM fit and predict"}
LIGHTGBM_SCRIPT = {"baseline": "LightGBM script"}
OWN_PREDICT = {"baseline": "predict"}


def measure_startup(size: str, directory: Path) -> Iterator[Row]:
    "Measure the start of the command and the imports."
    commands: dict[str, list[Any]] = {
        "--help": [EXECUTABLE, "--help"],
        "import conceptscale": [sys.executable, "-c", "import conceptscale"],
        "import ConceptForecaster": [sys.executable, "-c", "from conceptscale import ConceptForecaster"],
        "import its libraries": [sys.executable, "-c", "import pandas, scipy.linalg, scipy.special"],
    }
    *rows, baseline = time_commands(commands, COMMAND_CALL_COUNT)
    yield from (row | {"baseline": baseline["operation"]} for row in rows)
    yield baseline


def measure_retail(size: str, directory: Path) -> Iterator[Row]:
    "Measure `conceptscale report` on one of the suite's monthly series, and a script that forecasts it with Prophet."
    path = suite.DIRECTORY / f"{size}.csv.gz"
    horizon = suite.load_tasks()[size]["horizon"]
    commands = {
        "conceptscale report": [EXECUTABLE, "report", path, "--out", directory],
        "Prophet script": [get_peer_python("prophet"), ROOT / "tools/prophet_peer.py", path, horizon],
    }
    report, script = time_commands(commands, COMMAND_CALL_COUNT)
    yield from (report | {"baseline": "Prophet script"}, script)


def split_table(table: pd.DataFrame, horizon: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    "Return the history, and the last `horizon` rows of each series."
    is_history = table["ds"] < table["ds"].iloc[-horizon]
    return table[is_history].reset_index(drop=True), table[~is_history].reset_index(drop=True)


def add_rows(operation: str, first: Row, second: Row) -> Row:
    "Return the row of two operations, one after the other."
    times = (first["seconds"] + second["seconds"], first["cpu_seconds"] + second["cpu_seconds"])
    return summarize_calls(operation, [times], max(first["peak_mb"], second["peak_mb"]))


def measure_mlforecast(history: pd.DataFrame, actual: pd.DataFrame, season: int, directory: Path) -> Iterator[Row]:
    "Measure mlforecast's LightGBM. Each row has the peak memory of its whole process."
    history.to_parquet(directory / "history.parquet")
    actual.drop(columns="y").to_parquet(directory / "future.parquet")
    python = get_peer_python("mlforecast")
    time_command("write bytecode", python, "-c", "import lightgbm, mlforecast, pyarrow.parquet")
    frequency = "D" if history["ds"].dtype.kind == "M" else 1
    script = time_command("LightGBM script", python, ROOT / "tools/mlforecast_peer.py", directory, frequency, season)
    fit_times, predict_times = np.diff(json.loads((directory / "times.json").read_bytes()), axis=0).tolist()
    fit = summarize_calls("LightGBM fit", [fit_times], script["peak_mb"])
    predict = summarize_calls("LightGBM predict", [predict_times], script["peak_mb"])
    mae = compute_mae(actual["y"], pd.read_parquet(directory / "forecast.parquet")["forecast"])
    yield from (fit, predict, add_rows("LightGBM fit and predict", fit, predict) | {"mae": mae}, script)


def measure_forecasts(model: cs.ConceptForecaster, history: pd.DataFrame, actual: pd.DataFrame) -> Iterator[Row]:
    "Fit `model`, and measure that, its forecast with quantiles, and its explanation with the components."
    future = actual.drop(columns="y")
    _, fit = measure_operation("fit", partial(model.fit, history), repeat=False)
    forecast, predict = measure_operation("predict", partial(model.predict, history, future, quantiles=QUANTILES))
    yield fit | LIGHTGBM_FIT
    yield predict | {"baseline": "LightGBM predict"}
    yield add_rows("fit and predict", fit, predict) | LIGHTGBM_BOTH | {"mae": compute_mae(actual["y"], forecast["y"])}
    yield time_operation("explain", lambda: model.explain(history, future).components) | OWN_PREDICT


def measure_panel(size: str, directory: Path) -> Iterator[Row]:
    "Measure daily series of two years, without covariates."
    history, actual = split_table(speed_tables.generate_panel(int(size)), speed_tables.DAILY_HORIZON)
    model = cs.ConceptForecaster("y", series="unique_id", horizon=speed_tables.DAILY_HORIZON)
    yield from measure_forecasts(model, history, actual)
    yield from measure_mlforecast(history, actual, 7, directory)


def measure_sales(size: str, directory: Path) -> Iterator[Row]:
    "Measure every feature, and both commands, on daily series with covariates, holidays and events."
    horizon = speed_tables.DAILY_HORIZON
    history, actual = split_table(speed_tables.generate_sales(int(size)), horizon)
    future = actual.drop(columns="y")
    known = ["price", "promotion"]
    model = cs.ConceptForecaster("y", known, horizon=horizon, country="US", events=speed_tables.EVENTS, device="cpu")
    yield from measure_forecasts(model, history, actual)
    operations: dict[str, Callable[[], Any]] = {
        "explain as text": lambda: model.explain(history, future).to_text(),
        "predict_total": partial(model.predict_total, history, future, freq="W"),
        "explain_total": lambda: model.explain_total(history, future).components,
        "explain_error": lambda: model.explain_error(history, future, actual.assign(price=5.0)).components,
        "what_if": partial(model.what_if, history, future, future.assign(promotion=1)),
        "compute_response_curve": partial(model.compute_response_curve, "price"),
        "save": partial(model.save, directory / "model"),
        "load": partial(cs.load, directory / "model"),
    }
    yield from (time_operation(name, function) | OWN_PREDICT for name, function in operations.items())
    yield time_operation("cross_validate", cs.cross_validate, model, history, n_windows=2) | LIGHTGBM_BOTH
    yield from measure_mlforecast(history, actual, 7, directory)
    pd.concat([history, future]).to_parquet(path := directory / "sales.parquet", index=False)
    options = [path, "--target", "y", "--known", *known, "--country", "US", "--device", "cpu", "--out"]
    for command in ("forecast", "report"):
        yield (
            time_command(f"conceptscale {command}", EXECUTABLE, command, *options, directory / command)
            | LIGHTGBM_SCRIPT
        )


def measure_calendar(size: str, directory: Path) -> Iterator[Row]:
    "Measure a series with opening hours. mlforecast has no such frequency, and gets row numbers in place of times."
    horizon = speed_tables.OPEN_ROWS_PER_DAY
    table = speed_tables.generate_opening_hours(int(size))
    model = cs.ConceptForecaster("y", series="unique_id", horizon=horizon, device="cpu")
    yield from measure_forecasts(model, *split_table(table, horizon))
    yield from measure_mlforecast(*split_table(table.assign(ds=table.index), horizon), horizon, directory)
    table.to_parquet(path := directory / "visits.parquet")
    command = [EXECUTABLE, "report", path, "--target", "y", "--horizon", horizon, "--device", "cpu", "--out", directory]
    yield time_command("conceptscale report", *command) | LIGHTGBM_SCRIPT


def measure_hourly(size: str, directory: Path) -> Iterator[Row]:
    "Measure one hourly series with known columns, beside the reference LightGBM."
    table = speed_tables.generate_hourly_table(*HOURLY_SHAPES[size])
    length = 24 if size == "small" else 96
    known = list(table.columns[1:])
    train_count = len(table) * 8 // 10
    history = table[:train_count]
    future = table[known][train_count : train_count + length]
    model = cs.ConceptForecaster("y", known, lookback=length, horizon=length, device="cpu", progress=False)
    yield measure_operation("fit", partial(model.fit, history), repeat=False)[1] | LIGHTGBM_FIT
    yield time_operation("predict", model.predict, history, future, quantiles=QUANTILES) | LIGHTGBM_FIT
    yield time_operation("explain", lambda: model.explain(history, future).components) | OWN_PREDICT
    yield time_operation("backtest", model.backtest, table, stride=length) | LIGHTGBM_FIT
    table.to_csv(path := directory / "table.csv")
    options = ["--target", "y", "--known", *known, "--lookback", length, "--horizon", length, "--device", "cpu"]
    yield time_command("conceptscale report", EXECUTABLE, "report", path, *options, "--out", directory) | LIGHTGBM_FIT

    from conceptscale.baselines.trees import fit_reference_lightgbm  # imports torch, which the rows above do not count

    def fit_baseline(rows: pd.DataFrame) -> None:
        counts = {"train_row_count": len(rows) * 7 // 8, "validation_row_count": len(rows) // 8}
        fit_reference_lightgbm(rows, "y", known, **counts, lookback=length, horizon=length, feature_set="covariates")

    fit_baseline(history[:length])  # so that no import is timed
    yield measure_operation("LightGBM fit", partial(fit_baseline, history), repeat=False)[1]


def fit_after_barrier(estimator: str, barrier: Barrier) -> tuple[tuple[float, float], float]:
    "Return the times and the peak memory of a fit that starts when every process has reached `barrier`."
    table = speed_tables.generate_hourly_table(*HOURLY_SHAPES["year"])
    model = getattr(cs, estimator)("y", list(table.columns[1:]), lookback=96, horizon=24, device="cpu", progress=False)
    barrier.wait(BARRIER_TIMEOUT_SECONDS)
    measurement = measure_call(partial(time_call, partial(model.fit, table)))
    return measurement.result, measurement.peak_mb


def measure_concurrency(size: str, directory: Path) -> Iterator[Row]:
    "Measure the slowest of one and of two processes that fit the estimator `size`, with the default thread counts."
    for name in THREAD_VARIABLES:
        os.environ.pop(name, None)
    with multiprocessing.get_context("spawn").Manager() as manager, ThreadPoolExecutor(2) as executor:
        for operation, count in {"one fit": 1, "two fits at once": 2}.items():
            fit = partial(fit_after_barrier, size, manager.Barrier(count))
            times, peak_mb = max(executor.map(run_in_subprocess, [fit] * count))
            yield summarize_calls(operation, [times], peak_mb) | ({"baseline": "one fit"} if count > 1 else {})


PARTS: dict[str, Callable[[str, Path], Iterator[Row]]] = {
    "startup": measure_startup,
    "retail": measure_retail,
    "panel": measure_panel,
    "sales": measure_sales,
    "calendar": measure_calendar,
    "hourly": measure_hourly,
    "concurrency": measure_concurrency,
}


@job_function("speed", version=2)
def run_job(part: str, size: str) -> dict[str, Any]:
    "Measure one part at one size, with its baselines."
    return measure_in_subprocess(partial(PARTS[part], size))


if __name__ == "__main__":
    print_ratios(run_benchmark(run_job, GRID, RESULTS_DIRECTORY))
