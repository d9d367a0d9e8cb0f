"""Time and memory of `conceptscale forecast` on a local Dask cluster, whose two workers have 2 GB each.

The generated table has two years of daily sales for each series, with a price and a promotion flag, and 28 rows to
forecast. Each file holds a few days of every series, so every row is shuffled. There are two steps, each with a client
process of its own: a model is fitted and saved, and then the command forecasts from it, as a daily job does.
The client's peak memory is read from /proc, so this needs Linux.
"""

import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask
import distributed
import numpy as np
import pandas as pd
import psutil

import conceptscale as cs
from benchmarks import RESULTS_DIRECTORY
from conceptscale.cli import main
from conceptscale.experiments.benchmarking import run_benchmark, run_in_subprocess
from conceptscale.experiments.runner import job_function
from conceptscale.forecasters.distributed.parquet import MAX_PARTITION_ROWS, read_parquet_partitions
from conceptscale.pipeline import fit_to_table, use_scheduler

SERIES_COUNTS = (5_000, 100_000)
HISTORY_DAYS = 730
HORIZON = 28
WORKER_COUNT = 2
WORKER_MEMORY = "2GB"
CHECKED_SERIES = 200  # forecast again on one machine
SAMPLING_SECONDS = 0.05
# As in the tutorial. By default Dask makes glibc return freed memory at once, and each large array waits for new pages.
WORKER_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": 2**27, "MALLOC_MMAP_THRESHOLD_": 2**25}


def write_table(directory: Path, series_count: int) -> None:
    "Write the generated table, in files of at most `MAX_PARTITION_ROWS` rows."
    generator = np.random.default_rng(0)
    days = pd.date_range("2023-01-01", periods=HISTORY_DAYS + HORIZON)
    names = pd.array([f"item-{index:07}" for index in range(series_count)], dtype="str")
    sizes = generator.lognormal(2.5, 1.2, series_count)
    weekly = generator.normal(0, 0.15, (7, series_count))
    yearly = generator.uniform(0, 0.3, series_count)
    prices = generator.uniform(2, 20, series_count)
    levels = np.zeros((1, series_count))
    directory.mkdir()
    day_count = max(1, MAX_PARTITION_ROWS // series_count)
    for start in range(0, len(days), day_count):
        dates = days[start : start + day_count]
        shape = (len(dates), series_count)
        levels = levels[-1] + generator.normal(0, 0.01, shape).cumsum(axis=0)
        promotion = generator.random(shape) < 0.08
        season = weekly[dates.day_of_week] + np.sin(2 * np.pi * dates.day_of_year.to_numpy() / 365.25)[:, None] * yearly
        sold = generator.poisson(sizes * np.exp(levels + season + 0.4 * promotion)).astype(float)
        sold[dates >= days[HISTORY_DAYS]] = np.nan
        columns = {"price": (prices * (1 - 0.2 * promotion)).round(2), "promotion": 1 * promotion, "sold": sold}
        table = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
        table.insert(0, "date", dates.repeat(series_count))
        table.insert(1, "item", names.take(np.tile(np.arange(series_count), len(dates))))
        table.to_parquet(directory / f"{start:04}.parquet", index=False)


@contextmanager
def measure_processes(client: Any) -> Iterator[dict[str, Any]]:
    "Yield a dictionary, which on exit has the time and the peak memory of the workers, and their number of restarts."
    workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
    result: dict[str, Any] = {"worker_peak_mb": 0.0}
    finished = threading.Event()

    def count_cpu_seconds() -> float:
        return float(sum(sum(worker.cpu_times()[:2]) for worker in workers if worker.is_running()))

    def sample_memory() -> None:
        with suppress(psutil.NoSuchProcess):
            while not finished.wait(SAMPLING_SECONDS):
                sizes = (worker.memory_info().rss / 1e6 for worker in workers)
                result["worker_peak_mb"] = max(result["worker_peak_mb"], *sizes)

    sampler = threading.Thread(target=sample_memory)
    start_cpu_seconds = count_cpu_seconds()
    start = time.perf_counter()
    sampler.start()
    try:
        yield result
    finally:
        finished.set()
        sampler.join()
    result["seconds"] = time.perf_counter() - start
    result["worker_cpu_seconds"] = count_cpu_seconds() - start_cpu_seconds
    result["worker_restarts"] = sum(not worker.is_running() for worker in workers)


def run_step(step: str, directory: Path, address: str) -> dict[str, float]:
    "Run `step` in this process, which is new, and return its CPU time and peak memory."
    if step == "fit":
        model = cs.ConceptForecaster("sold", known=["price", "promotion"], series="item", country="US", progress=False)
        with use_scheduler(address):
            fit_to_table(model, read_parquet_partitions(directory / "sales")).save(directory / "model")
    else:
        options = ["--model", directory / "model", "--out", directory / "out", "--scheduler", address]
        if main(["forecast", str(directory / "sales"), *map(str, options)]):
            raise RuntimeError("conceptscale forecast failed.")
    peak_kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return {"client_cpu_seconds": time.process_time(), "client_peak_mb": int(peak_kilobytes) * 1024 / 1e6}


def check_forecasts(directory: Path, series_count: int) -> dict[str, float]:
    "Return the output's size, and its largest relative difference from one machine's forecast of some series."
    names = [f"item-{index:07}" for index in range(0, series_count, series_count // CHECKED_SERIES)]
    table, stored = (
        pd.read_parquet(directory / name, filters=[("item", "in", names)]).sort_values(["item", "date"])
        for name in ("sales", "out/forecast")
    )
    is_history = table.sold.notna()
    model: Any = cs.load(directory / "model")
    expected = model.predict(table[is_history], table[~is_history], levels=[80, 95])
    values = expected.drop(columns="item")
    differences = np.abs(stored[values.columns].to_numpy() - values.to_numpy()) / (1 + np.abs(values.to_numpy()))
    return {
        "forecast_rows": json.loads((directory / "out/_manifest.json").read_text(encoding="utf-8"))["row_count"],
        "output_mb": sum(path.stat().st_size for path in (directory / "out").rglob("*.parquet")) / 1e6,
        "has_decoder": model.decoder_ is not None,  # its attribution costs several forecasts
        "max_difference": float(differences.max()),
    }


@job_function("distributed", version=1)
def run_job(series: int) -> dict[str, Any]:
    "Fit a model to a table of `series` series, and forecast them all with their components."
    rows = []
    settings = {f"distributed.nanny.pre-spawn-environ.{name}": value for name, value in WORKER_ENVIRONMENT.items()}
    with TemporaryDirectory() as name, dask.config.set(settings):
        directory = Path(name)
        write_table(directory / "sales", series)
        cluster = distributed.LocalCluster(
            n_workers=WORKER_COUNT,
            threads_per_worker=1,
            memory_limit=WORKER_MEMORY,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # with None, the scheduler's HTTP server binds port 8787
            scheduler_kwargs={"dashboard": False},
            local_directory=name,
            silence_logs=logging.ERROR,
        )
        with cluster, distributed.Client(cluster, set_as_default=False) as client:
            for step in ("fit", "forecast"):
                with measure_processes(client) as workers:
                    own = run_in_subprocess(partial(run_step, step, directory, cluster.scheduler_address))
                rows.append({"step": step, "input_rows": series * (HISTORY_DAYS + HORIZON), **workers, **own})
        rows[-1] |= check_forecasts(directory, series)
    return {"rows": rows}


GRID = [{"series": count} for count in SERIES_COUNTS]

if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
