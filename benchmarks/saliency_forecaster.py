"""SaliencyForecaster's test error on CrossScaleNet's benchmarks, beside that paper's means and the last value.

python -m benchmarks.saliency_forecaster [--workers N] [--only dataset=ETTh1] [--report]

Its maps are measured by `saliency_recovery` and `saliency_faithfulness`, and its time and memory by `saliency_cost`.
"""

import time
from typing import Any

import numpy as np

from benchmarks import RESULTS_DIRECTORY
from benchmarks.crossscalenet import GRID, compare_with_published
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.protocols import BenchmarkDataset, load_public_dataset, score_estimator, score_forecasts
from conceptscale.experiments.runner import job_function
from conceptscale.forecasters.saliency_forecaster import SaliencyForecaster


def fit_saliency_forecaster(dataset: BenchmarkDataset, horizon: int, seed: int) -> SaliencyForecaster:
    "Fit the default configuration on the CPU. Its steps are too small to benefit from a GPU that many workers share."
    model = SaliencyForecaster(**dataset.get_estimator_arguments(horizon), seed=seed, device="cpu", progress=False)
    return model.fit(dataset.train, dataset.validation)


def compute_naive_mse(dataset: BenchmarkDataset, horizon: int) -> float:
    "Return the standardized MSE of repeating the last value."
    values = dataset.data[dataset.targets].to_numpy()
    scores = score_forecasts(lambda origins: np.repeat(values[origins - 1, None], horizon, axis=1), dataset, horizon)
    return float(scores["mse_standardised"])


@job_function("saliency_forecaster", version=2)
def run_job(dataset: str, horizon: int, seed: int) -> dict[str, Any]:
    "Fit with the defaults, and score every test window."
    benchmark = load_public_dataset(dataset)
    start = time.perf_counter()
    model = fit_saliency_forecaster(benchmark, horizon, seed)
    seconds = time.perf_counter() - start
    scores = score_estimator(model, benchmark)
    return {
        "mse": scores["mse_standardised"],
        "mae": scores["mae_standardised"],
        "last_value_mse": compute_naive_mse(benchmark, horizon),
        "windows": scores["windows"],
        "trust": float(model.network_.own_past.trust),
        "terms": len(model.terms_),
        "fit_seconds": round(seconds, 1),
    }


if __name__ == "__main__":
    if len(rows := run_benchmark(run_job, GRID, RESULTS_DIRECTORY)):
        means = compare_with_published(rows).join(rows.groupby("dataset")["last_value_mse"].mean())
        by_horizon = rows.pivot_table("mse", "dataset", "horizon")
        for table in (by_horizon, means):
            print(f"\n{table.to_string(float_format='{:.4f}'.format, na_rep='')}")
