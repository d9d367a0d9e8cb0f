"""ConceptForecaster, with its defaults, on periodic data, delayed effects and many series.

The `peer_` keys are those of each case's baseline: LightGBM, SaliencyForecaster, or one model for each station.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import RESULTS_DIRECTORY, STATIONS, TEST_STRIDE
from conceptscale.concepts.rules import Stat, walk_nodes
from conceptscale.data.synthetic import syn
from conceptscale.experiments.benchmarking import measure_call, run_benchmark
from conceptscale.experiments.jobs import fit_estimator, fit_lightgbm
from conceptscale.experiments.protocols import (
    BenchmarkDataset,
    load_public_dataset,
    score_estimator,
    score_forecasts,
    split_dataset,
)
from conceptscale.experiments.runner import job_function
from conceptscale.forecasters.concept_forecaster import ConceptForecaster
from conceptscale.metrics import compute_mae

type Result = dict[str, Any]
TOP_CONCEPT_COUNT = 10  # the most important concepts, which are checked against the ground truth


def _fit_on_cpu(dataset: BenchmarkDataset, seed: int, model: str = "ConceptForecaster") -> Any:
    parameters: dict[str, Any] = {"point_forecast": "median"} if model == "ConceptForecaster" else {}
    return fit_estimator(dataset, model, seed, device="cpu", **parameters)[0]


def run_periodic(dataset: str, seed: int) -> Result:
    "Compare the MAE and the fit time with LightGBM's."
    benchmark = load_public_dataset(dataset)
    fit = measure_call(lambda: _fit_on_cpu(benchmark, seed))
    baseline = fit_lightgbm(benchmark, seed)
    return {
        "mae": score_estimator(fit.result, benchmark, TEST_STRIDE)["mae"],
        "peer_mae": score_forecasts(baseline.forecast, benchmark, benchmark.horizons[0], TEST_STRIDE)["mae"],
        "fit_seconds": fit.seconds,
        "peer_seconds": baseline.fit_seconds,
    }


def run_delayed(dataset: str, seed: int) -> Result:
    "`true_share` is the fraction of the top concepts that read only true (lag, covariate) pairs."
    synthetic = syn(int(dataset.removeprefix("SYN")), seed)
    benchmark = split_dataset(synthetic.data, "y", lookback=96, horizons=(24,))
    model = _fit_on_cpu(benchmark, seed)
    true_pairs = {(lag, f"x{covariate}") for effect in synthetic.effects for lag, covariate in effect.cells}

    def reads_only_true_pairs(name: str) -> bool:
        nodes = [node for node in walk_nodes(model.concept_set_[name].rule) if isinstance(node, Stat)]
        pairs = {
            (node.lag + row * node.every, node.channel)
            for node in nodes
            for row in range(node.span or benchmark.lookback)
        }
        return bool(pairs) and pairs <= true_pairs

    importance = model.importance(benchmark.data, benchmark.test_start).table
    ranked = [name for name in importance.index if name in model.concept_set_]
    return {
        "mae": score_estimator(model, benchmark, TEST_STRIDE)["mae"],
        "peer_mae": score_estimator(_fit_on_cpu(benchmark, seed, "SaliencyForecaster"), benchmark, TEST_STRIDE)["mae"],
        "true_share": np.mean([reads_only_true_pairs(name) for name in ranked[:TOP_CONCEPT_COUNT]]),
    }


def run_stations(seed: int) -> Result:
    "Compare one global model of the three stations with one model for each."
    datasets = {}
    for station in STATIONS:
        source = load_public_dataset(f"beijing/{station}")
        datasets[station] = split_dataset(source.data, source.target, source.known, lookback=168, horizons=(24,))

    def concatenate_split(split: str) -> pd.DataFrame:
        return pd.concat(getattr(dataset, split).assign(station=name) for name, dataset in datasets.items())

    first = datasets[STATIONS[0]]
    model = ConceptForecaster(
        **first.get_estimator_arguments(),
        series="station",
        point_forecast="median",
        seed=seed,
        device="cpu",
        progress=False,
    )
    model.fit(concatenate_split("train"), concatenate_split("validation"))
    backtest = model.backtest(concatenate_split("data"), first.test_start, TEST_STRIDE)
    errors = {name: compute_mae(rows["actual"], rows["forecast"]) for name, rows in backtest.groupby("station")}
    rows = [
        {
            "dataset": name,
            "mae": errors[name],
            "peer_mae": score_estimator(_fit_on_cpu(dataset, seed), dataset, TEST_STRIDE)["mae"],
        }
        for name, dataset in datasets.items()
    ]
    return {"rows": rows}


def generate_sales(series_count: int, seed: int, row_count: int = 2000) -> pd.DataFrame:
    "Generate hourly sales that span four orders of magnitude, with a daily cycle, drift and known promotions."
    rng = np.random.default_rng(seed)
    shape = (series_count, row_count)
    promotion = rng.random((series_count, row_count // 24 + 1)).repeat(24, axis=1)[:, :row_count] < 0.1
    cycle = 0.5 * np.sin(np.arange(row_count) * np.pi / 12 + rng.uniform(0, 2, (series_count, 1)))
    noise = rng.normal(0, 0.005, shape).cumsum(axis=1) + rng.normal(0, 0.1, shape)
    sales = 10 ** rng.uniform(0, 4, (series_count, 1)) * np.exp(cycle + noise + 0.4 * promotion)
    index = pd.MultiIndex.from_product([range(series_count), pd.date_range("2024", periods=row_count, freq="h")])
    table = pd.DataFrame({"y": sales.ravel(), "promotion": promotion.ravel()}, index)
    return table.rename_axis(["unique_id", "ds"]).reset_index()


def run_many_series(series: int, seed: int) -> Result:
    "Measure the fit time and the peak memory on that many `series`."
    table = generate_sales(series, seed)
    model = ConceptForecaster("y", ["promotion"], series="unique_id", seed=seed, device="cpu", progress=False)
    fit = measure_call(lambda: model.fit(table))
    return {"fit_seconds": fit.seconds, "peak_mb": fit.peak_mb}


CASES: dict[str, Callable[..., Result]] = {
    "periodic": run_periodic,
    "delayed": run_delayed,
    "stations": run_stations,
    "many_series": run_many_series,
}
GRID: list[dict[str, Any]] = [
    *({"case": "many_series", "series": series, "seed": 0} for series in (50, 500)),
    *({"case": "periodic", "dataset": name, "seed": 0} for name in ("bike", "epf/NP", "epf/PJM")),
    *({"case": "delayed", "dataset": f"SYN{number}", "seed": 0} for number in (5, 6, 7)),
    {"case": "stations", "seed": 0},
]


@job_function("real_work", version=2)
def run_job(case: str, **settings: Any) -> Result:
    "Run one of `CASES`."
    return CASES[case](**settings)


if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
