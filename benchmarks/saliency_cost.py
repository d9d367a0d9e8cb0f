"""SaliencyForecaster's fit time beside CrossScaleNet's, and its time and memory on 862 channels.

python -m benchmarks.saliency_cost [--only case=timing] [--fresh] [--report]

Run it on an idle machine, with one worker.
"""

import resource
import sys
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import RESULTS_DIRECTORY, SEEDS
from conceptscale.experiments.benchmarking import measure_call, run_benchmark, run_in_subprocess
from conceptscale.experiments.protocols import load_public_dataset, split_dataset
from conceptscale.experiments.runner import job_function
from conceptscale.forecasters.crossscalenet import CrossScaleNet
from conceptscale.forecasters.saliency_forecaster import SaliencyForecaster

GRID: list[dict[str, Any]] = [*({"case": "timing", "seed": seed} for seed in SEEDS), {"case": "wide", "seed": 0}]
# The shape of the Traffic benchmark.
ROW_COUNT = 17_544
SENSOR_COUNT = 862
CONGESTION_LAG = 3
CHECKED_SENSORS = range(1, SENSOR_COUNT, 44)  # 20 sensors


def compare_fit_times(seed: int) -> dict[str, Any]:
    "Time both estimators with their defaults, on ETTh1 at horizon 96."
    dataset = load_public_dataset("ETTh1")

    def time_fit(estimator_class: type[SaliencyForecaster | CrossScaleNet]) -> float:
        model = estimator_class(**dataset.get_estimator_arguments(96), seed=seed, device="cpu", progress=False)
        return measure_call(lambda: model.fit(dataset.train, dataset.validation)).seconds

    seconds = time_fit(SaliencyForecaster)
    crossscalenet_seconds = time_fit(CrossScaleNet)
    return {
        "fit_seconds": seconds,
        "crossscalenet_seconds": crossscalenet_seconds,
        "ratio": seconds / crossscalenet_seconds,
    }


def generate_traffic(seed: int) -> pd.DataFrame:
    "Generate a daily cycle, and congestion that reaches the next sensor after `CONGESTION_LAG` hours."
    rng = np.random.default_rng(seed)
    congestion = pd.DataFrame(rng.standard_normal((ROW_COUNT, SENSOR_COUNT))).ewm(alpha=0.2).mean()
    congestion += 0.7 * congestion.shift(CONGESTION_LAG, fill_value=0).shift(1, axis="columns", fill_value=0)
    cycle = np.sin(2 * np.pi * np.arange(ROW_COUNT)[:, None] / 24 + rng.uniform(0, 2, SENSOR_COUNT))
    return (congestion + cycle).add_prefix("sensor ").set_axis(pd.date_range("2015-01-01", periods=ROW_COUNT, freq="h"))


def measure_wide_table(seed: int) -> dict[str, Any]:
    "Forecast every sensor. `found` is the fraction of `CHECKED_SENSORS` whose map peaks at the true sensor and lag."
    data = generate_traffic(seed)
    dataset = split_dataset(data, list(data.columns))
    model = SaliencyForecaster(**dataset.get_estimator_arguments(96), seed=seed, device="cpu", progress=False)
    times = {
        "fit_seconds": measure_call(lambda: model.fit(dataset.train, dataset.validation)).seconds,
        "saliency_seconds": measure_call(lambda: model.saliency(data[-160:], step=None)).seconds,
        "explain_seconds": measure_call(lambda: model.explain(data[-96:], target=data.columns[1])).seconds,
    }

    def finds_source(index: int) -> bool:
        saliency = model.saliency(data[-112:], 1, data.columns[index]).drop(columns=data.columns[index])
        return bool(saliency.stack().idxmax() == (CONGESTION_LAG, data.columns[index - 1]))

    found = np.mean([finds_source(index) for index in CHECKED_SENSORS])
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {**times, "peak_gb": peak_bytes / 1e9, "terms": len(model.terms_), "found": found}


@job_function("saliency_cost", version=2)
def run_job(case: str, seed: int) -> dict[str, Any]:
    "Run the case `timing`, or `wide` in a new process so that the peak memory is its own."
    return compare_fit_times(seed) if case == "timing" else run_in_subprocess(partial(measure_wide_table, seed))


if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
