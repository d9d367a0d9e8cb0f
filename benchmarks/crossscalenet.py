"""CrossScaleNet's test error on the paper's benchmarks, beside the published means of its Tables 5 and 6.

python -m benchmarks.crossscalenet [--workers N] [--only dataset=ETTh1] [--report]
"""

import time
from typing import Any

import pandas as pd

from benchmarks import RESULTS_DIRECTORY, SEEDS
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.protocols import LONG_HORIZONS, SHORT_HORIZONS, load_public_dataset, score_estimator
from conceptscale.experiments.runner import job_function
from conceptscale.experiments.tables import load_published_table
from conceptscale.forecasters.crossscalenet import CrossScaleNet

LONG_TERM_DATASETS = ("weather", "ETTm1", "ETTm2", "ETTh1", "ETTh2", "exchange")
HORIZONS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(LONG_TERM_DATASETS, LONG_HORIZONS),
    "beijing-pm25": SHORT_HORIZONS,
}
GRID = [
    {"dataset": dataset, "horizon": horizon, "seed": seed}
    for seed in SEEDS  # outermost, so that an interrupted run leaves complete seeds
    for dataset, horizons in HORIZONS.items()
    for horizon in reversed(horizons)  # the longest job first
]


@job_function("crossscalenet", version=1)
def run_job(dataset: str, horizon: int, seed: int) -> dict[str, Any]:
    "Fit with the defaults, which are the paper's settings at these sizes, and score every test window."
    benchmark = load_public_dataset(dataset)
    model = CrossScaleNet(**benchmark.get_estimator_arguments(horizon), seed=seed, progress=False)
    start = time.perf_counter()
    model.fit(benchmark.train, benchmark.validation)
    seconds = time.perf_counter() - start
    scores = score_estimator(model, benchmark)
    return {
        "mse": scores["mse_standardised"],
        "mae": scores["mae_standardised"],
        "windows": scores["windows"],
        "validation_mse": model.history_["validation_error"].min(),
        "learning_rate": model.learning_rate_,
        "epochs": len(model.history_),
        "steps": int(model.history_["step"].max()),
        "fit_seconds": round(seconds, 1),
        "device": model.device_.type,
    }


def load_published_means() -> pd.DataFrame:
    "Return CrossScaleNet's published `mse` and `mae`, as means over the horizons, by data set."
    rows = pd.concat(load_published_table("crossscalenet", table) for table in (5, 6))
    return rows.query("model == 'CrossScaleNet' and horizon == 'mean'").set_index("dataset")[["mse", "mae"]]


def compare_with_published(rows: pd.DataFrame) -> pd.DataFrame:
    "Return each data set's mean over the seeds that were run at every horizon, beside the published mean."
    groups = rows.groupby(["dataset", "seed"])
    is_complete = [count == len(HORIZONS[dataset]) for (dataset, _), count in groups.size().items()]
    by_dataset = groups[["mse", "mae"]].mean()[is_complete].groupby("dataset")
    table = by_dataset.mean().assign(mse_sd=by_dataset["mse"].std(), seeds=by_dataset.size())
    table = table.join(load_published_means().add_prefix("published_"))
    return table.assign(mse_difference_percent=100 * (table["mse"] / table["published_mse"] - 1))


if __name__ == "__main__":
    if len(rows := run_benchmark(run_job, GRID, RESULTS_DIRECTORY)):
        print(f"\n{compare_with_published(rows).to_string(float_format='{:.4f}'.format)}")
