"""Coverage and width of the 80% and 90% prediction intervals, over every seventh test window."""

from typing import Any

import pandas as pd

import conceptscale as cs
from benchmarks import RESULTS_DIRECTORY, SEEDS, STATIONS, TEST_STRIDE
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.protocols import load_public_dataset
from conceptscale.experiments.runner import job_function
from conceptscale.metrics import compute_coverage, compute_mae

LEVELS = (80, 90)
STATION_DATASETS = [f"beijing/{station}" for station in STATIONS]


def score_interval(backtest: pd.DataFrame, level: int) -> dict[str, float]:
    "Return the coverage in percent, overall and in the top quartile of forecasts, and the mean width."
    lower = backtest[f"forecast-lo-{level}"]
    upper = backtest[f"forecast-hi-{level}"]
    is_top = backtest["forecast"] >= backtest["forecast"].quantile(0.75)
    return {
        f"covered_{level}": 100 * compute_coverage(backtest["actual"], lower, upper),
        f"top_quarter_{level}": 100 * compute_coverage(backtest["actual"].where(is_top), lower, upper),
        f"width_{level}": (upper - lower).mean(),
    }


@job_function("intervals", version=2)
def run_job(estimator: str, data: str, future_aware: bool, seed: int) -> dict[str, float]:
    "Fit `estimator` on the data set `data`, and score its intervals."
    dataset = load_public_dataset(data)
    model = getattr(cs, estimator)(
        **dataset.get_estimator_arguments(future_aware=future_aware), seed=seed, progress=False
    )
    model.fit(dataset.train, dataset.validation)
    backtest = model.backtest(dataset.data, dataset.test_start, TEST_STRIDE, LEVELS).dropna()
    scores = {"mae": compute_mae(backtest["actual"], backtest["forecast"])}
    for level in LEVELS:
        scores |= score_interval(backtest, level)
    return scores


def _build_grid(
    estimator: str, datasets: list[str], future_aware: bool, seeds: tuple[int, ...]
) -> list[dict[str, Any]]:
    return [
        {"estimator": estimator, "data": name, "future_aware": future_aware, "seed": seed}
        for name in datasets
        for seed in seeds
    ]


GRID = [
    *_build_grid("ConceptForecaster", [*STATION_DATASETS, "bike"], future_aware=True, seeds=SEEDS[:1]),
]

if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
