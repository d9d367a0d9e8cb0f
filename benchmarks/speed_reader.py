"""CPU time of `read_table` on generated files of 100 MB, over that of `pandas.read_csv` with parsed dates.

python -m benchmarks.speed_reader --fresh [--only layout="wide integers"] [--report]

`read_csv` is told the time column, its format, the separator and the decimal mark. `read_table` is told nothing, and
also sorts the rows by time.
"""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import conceptscale as cs
from benchmarks import RESULTS_DIRECTORY
from benchmarks.timing import time_call
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.runner import job_function

REPEAT_COUNT = 3  # alternating calls of the two readers; the medians count
SIZING_ROW_COUNT = 2000  # written first, to estimate the bytes in a row
PANEL_DAY_COUNT = 1000


def generate_series(row_count: int, column_count: int, decimals: int) -> pd.DataFrame:
    "Generate one series of measurements, a row for each minute."
    values = np.random.default_rng(0).normal(50, 15, (row_count, column_count)).round(decimals)
    times = pd.date_range("2015-01-01", periods=row_count, freq="min", name="time")
    return pd.DataFrame(values, times).add_prefix("sensor ")


def generate_panel(row_count: int) -> pd.DataFrame:
    "Generate daily sales with two text identifiers, ordered by series."
    rng = np.random.default_rng(0)
    series_indices, day_indices = np.divmod(np.arange(row_count), PANEL_DAY_COUNT)
    columns = {
        "store": np.strings.add("store_", (series_indices // 100).astype(str)),
        "item": np.strings.add("SKU-", (series_indices % 100).astype(str)),
        "sales": rng.poisson(20, row_count),
        "price": rng.uniform(1, 30, row_count).round(2),
        "promotion": rng.binomial(1, 0.1, row_count),
    }
    return pd.DataFrame(columns, pd.date_range("2021-01-01", periods=PANEL_DAY_COUNT, name="time")[day_indices])


class Layout(NamedTuple):
    "A table for any row count, and the arguments with which pandas writes and reads it."

    generate: Callable[[int], pd.DataFrame]
    options: Mapping[str, str]


ISO_TIME = {"date_format": "%Y-%m-%d %H:%M:%S"}
LAYOUTS = {
    "series with ISO times": Layout(lambda count: generate_series(count, 10, 2), ISO_TIME),
    "series with US times": Layout(lambda count: generate_series(count, 10, 2), {"date_format": "%m/%d/%Y %H:%M"}),
    "series with decimal commas": Layout(
        lambda count: generate_series(count, 10, 2), {"date_format": "%d.%m.%Y %H:%M", "sep": ";", "decimal": ","}
    ),
    "panel with ISO dates": Layout(generate_panel, {"date_format": "%Y-%m-%d"}),
    "panel with US dates": Layout(generate_panel, {"date_format": "%m/%d/%Y"}),
    "wide decimals": Layout(lambda count: generate_series(count, 800, 4), ISO_TIME),
    "wide integers": Layout(lambda count: generate_series(count, 300, 0).astype(int), ISO_TIME),
}
GRID = [{"layout": layout, "megabytes": 100} for layout in LAYOUTS]


def write_layout(layout: Layout, megabytes: float, path: Path) -> None:
    "Write a file of about `megabytes`."
    row_bytes = len(layout.generate(SIZING_ROW_COUNT).to_csv(header=False, **layout.options)) / SIZING_ROW_COUNT
    layout.generate(int(megabytes * 1e6 / row_bytes)).to_csv(path, **layout.options)


@job_function("speed_reader", version=1)
def run_job(layout: str, megabytes: float) -> dict[str, Any]:
    "Time both readers on one file, and check that they return the same values."
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        write_layout(LAYOUTS[layout], megabytes, path)
        read_table = partial(cs.read_table, path)
        read_csv = partial(pd.read_csv, path, index_col="time", parse_dates=["time"], **LAYOUTS[layout].options)
        table = read_table()
        pd.testing.assert_frame_equal(table, read_csv().sort_index(kind="stable"), check_freq=False)
        cpu_seconds = [[time_call(read)[1] for read in (read_table, read_csv)] for _ in range(REPEAT_COUNT)]
    seconds, baseline_seconds = np.median(cpu_seconds, axis=0)
    times = {"seconds": seconds, "baseline_seconds": baseline_seconds, "ratio": seconds / baseline_seconds}
    return {"row_count": len(table), "column_count": table.shape[1], **times}


if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
