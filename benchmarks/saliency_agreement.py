"""The rank agreement between seeds of SaliencyForecaster's map, at the first step and over the horizon.

python -m benchmarks.saliency_agreement [--workers N] [--only dataset=ETTh1] [--report]

`rank_correlation` is Spearman's correlation of two seeds' maps over their top tenth of entries, where it is lowest
and matters most. `overall_correlation` is over all entries. The suite's tables are included if the environment variable
CONCEPTSCALE_SUITE names their directory. Their maps are of the last eighth of each series, which `fit` holds out.
"""

import json
import os
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import RESULTS_DIRECTORY, SEEDS
from benchmarks.saliency_faithfulness import HORIZONS
from benchmarks.saliency_forecaster import fit_saliency_forecaster
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.protocols import load_public_dataset
from conceptscale.experiments.runner import job_function
from conceptscale.forecasters.saliency_forecaster import SaliencyForecaster

SUITE_VARIABLE = "CONCEPTSCALE_SUITE"
# The suite's hourly, daily and weekly tables whose map has at least five entries in its top tenth.
SUITE_TABLES = (
    "m4_hourly",
    "pjm_prices",
    "victoria_load",
    "washington_bicycles",
    "madrid_transport",
    "melbourne_pedestrians",
    "wikipedia_views",
    "orange_juice",
    "us_gasoline",
    "walmart",
)
TOP_FRACTION = 0.1
HOLDOUT_DIVISOR = 8
GRID = [{"dataset": dataset} for dataset in (*HORIZONS, *(SUITE_TABLES if SUITE_VARIABLE in os.environ else ()))]


def fit_public_models(dataset: str) -> tuple[list[SaliencyForecaster], pd.DataFrame]:
    "Return a model for each seed, and the test rows."
    benchmark = load_public_dataset(dataset)
    return [fit_saliency_forecaster(benchmark, HORIZONS[dataset], seed) for seed in SEEDS], benchmark.test_rows


def fit_suite_models(dataset: str) -> tuple[list[SaliencyForecaster], pd.DataFrame]:
    "Return a model for each seed, and the held-out rows with the look-back before them."
    directory = Path(os.environ[SUITE_VARIABLE])
    [task] = [task for task in json.loads((directory / "tasks.json").read_text()) if task["name"] == dataset]
    table = pd.read_csv(directory / f"{dataset}.csv.gz", parse_dates=["ds"])
    arguments = {"known": task["known"], "horizon": task["horizon"], "time": "ds", "device": "cpu", "progress": False}
    models = [SaliencyForecaster("y", seed=seed, **arguments).fit(table) for seed in SEEDS]
    series = table.groupby("unique_id")
    row_count = int(series.size().median()) // HOLDOUT_DIVISOR + models[0].lookback_ + models[0].horizon_
    return models, series.tail(row_count)


@job_function("saliency_agreement", version=1)
def run_job(dataset: str) -> dict[str, Any]:
    "Return a row for each pair of seeds, for the first step and for the horizon."
    models, data = fit_public_models(dataset) if dataset in HORIZONS else fit_suite_models(dataset)
    rows = []
    for label, step in {"first": 1, "horizon": None}.items():
        maps = pd.DataFrame({model.seed: model.saliency(data, step).stack() for model in models})
        for seed, other_seed in combinations(maps.columns, 2):
            top = maps.loc[maps[[seed, other_seed]].mean(axis=1).nlargest(round(TOP_FRACTION * len(maps))).index]
            correlations = {
                "rank_correlation": top[seed].corr(top[other_seed], method="spearman"),
                "overall_correlation": maps[seed].corr(maps[other_seed], method="spearman"),
            }
            rows.append({"steps": label, "seed": seed, "other_seed": other_seed, **correlations})
    return {"rows": rows}


if __name__ == "__main__":
    if len(rows := run_benchmark(run_job, GRID, RESULTS_DIRECTORY)):
        means = rows.pivot_table(["rank_correlation", "overall_correlation"], "dataset", "steps")
        print(f"\n{means.to_string(float_format='{:.3f}'.format)}")
