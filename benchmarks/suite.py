"""The default estimator on a suite of ordinary business tables, beside the baselines that the suite has stored.

CONCEPTSCALE_SUITE names a directory with `tasks.json`, a `NAME.csv.gz` of `unique_id, ds, y` and the known columns for
each task, and `peers.csv`. Each series ends in `windows` forecasts, `step` rows apart. The model is fitted at every
fourth origin, and is given the whole history at each. Errors are scaled by each series' own seasonal differences.
"""

import json
import os
import subprocess
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import conceptscale as cs
from benchmarks import RESULTS_DIRECTORY
from benchmarks.timing import get_peer_python
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.runner import job_function
from conceptscale.metrics import compute_coverage, compute_mase, compute_rmsse, compute_scaled_quantile_loss

QUANTILES = [decile / 10 for decile in range(1, 10)]
REFIT_INTERVAL = 4  # origins
MEASURES = ["mase", "rmsse", "sql"]
PEER_PROGRAM = """
import sys, peers, score
tasks = {task["name"]: task for task in score.tasks()}
print([score.score(tasks[name], peers.lightgbm) for name in sys.argv[1:]][-1]["cpu_seconds"])
"""
DIRECTORY = Path(os.environ.get("CONCEPTSCALE_SUITE", "suite"))


def load_tasks() -> dict[str, dict[str, Any]]:
    "Return the suite's tasks by name; none if `DIRECTORY` is not a suite."
    path = DIRECTORY / "tasks.json"
    return {task["name"]: task for task in json.loads(path.read_bytes())} if path.exists() else {}


def iterate_splits(task: dict[str, Any]) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    "Yield the history and the actual future at each origin, oldest first."
    table = pd.read_csv(DIRECTORY / f"{task['name']}.csv.gz", parse_dates=["ds"], dtype={"unique_id": str})
    remaining_counts = table.groupby("unique_id").cumcount(ascending=False)
    for window in range(task["windows"] - 1, -1, -1):
        end = window * task["step"]
        yield (
            table[remaining_counts >= end + task["horizon"]],
            table[remaining_counts.between(end, end + task["horizon"] - 1)],
        )


def score_series(history: pd.DataFrame, future: pd.DataFrame, forecast: pd.DataFrame, season: int) -> dict[str, float]:
    "Return the errors of one series' forecast."
    actual = future["y"].to_numpy()
    quantiles = forecast[[f"y-q{100 * probability:.0f}" for probability in QUANTILES]].to_numpy()
    return {
        "mase": compute_mase(actual, forecast["y-q50"], history["y"], season),
        "rmsse": compute_rmsse(actual, forecast["y"], history["y"], season),
        "sql": compute_scaled_quantile_loss(actual, quantiles, QUANTILES, history["y"], season),
        "cover80": compute_coverage(actual, quantiles[:, 0], quantiles[:, -1]),
    }


def time_lightgbm(task: str) -> float | None:
    "Return the CPU time of the suite's own LightGBM baseline on `task`, if the suite has `peers.py`."
    if not (script := DIRECTORY / "peers.py").exists():
        return None
    # The script's first task includes the imports, so the smallest task runs before `task`.
    warm_up = min(load_tasks(), key=lambda name: (DIRECTORY / f"{name}.csv.gz").stat().st_size)
    command = [str(get_peer_python("mlforecast")), "-c", PEER_PROGRAM, warm_up, task]
    output = subprocess.run(command, cwd=script.parent, check=True, capture_output=True, text=True).stdout
    return float(output)


@job_function("suite", version=2)
def run_job(task: str) -> dict[str, Any]:
    "Return the mean errors on one task, and the stored errors of the suite's baselines, as `METHOD MEASURE`."
    settings = load_tasks()[task]
    parameters = {name: settings[name] or None for name in ("known", "horizon", "country")}
    model = cs.ConceptForecaster("y", series="unique_id", progress=False, **parameters)
    scores = []
    seconds = 0.0
    value_count = 0
    for number, (history, future) in enumerate(iterate_splits(settings)):
        start = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            if number % REFIT_INTERVAL == 0:
                model.fit(history)
            forecast = model.predict(history, future.drop(columns="y"), quantiles=QUANTILES)
        seconds += time.process_time() - start
        value_count += int(future["y"].count())
        groups = [dict(list(frame.groupby("unique_id"))) for frame in (history, future, forecast)]
        scores += [
            score_series(groups[0][name], rows, groups[2][name], settings["season"]) for name, rows in groups[1].items()
        ]
    table = pd.DataFrame(scores)
    baselines = pd.read_csv(DIRECTORY / "peers.csv").query("task == @task").set_index("method")[MEASURES].stack()
    return {
        **table[np.isfinite(table["mase"])].mean(),
        "kind": settings["kind"],
        "test_values": value_count,
        "cpu_seconds": seconds,
        "baseline_cpu_seconds": time_lightgbm(task),
        **{f"{method} {measure}": value for (method, measure), value in baselines.items()},
    }


GRID = [{"task": name} for name in load_tasks()]

if __name__ == "__main__":
    if not GRID:
        raise SystemExit("Set CONCEPTSCALE_SUITE to a directory with tasks.json.")
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
