"""Time and peak memory of SaliencyForecaster, and of ConceptForecaster on a Beijing station beside its baselines.

python -m benchmarks.speed_networks --fresh [--only part=saliency,NHITS] [--only size=station] [--report]

Run it with one worker. NHITS and TFT train until they converge, which takes far longer than all of `benchmarks.speed`.
`station` is Aotizhongxin under the ConceptTS paper's protocol. The other sizes are generated, and nothing was tuned on
them: `generated` has the station's shape, and `rows` and `columns` multiply one of its dimensions by ten.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import conceptscale as cs
from benchmarks import RESULTS_DIRECTORY, TEST_STRIDE
from benchmarks.speed_tables import generate_hourly_table
from benchmarks.timing import Row, measure_in_subprocess, measure_operation, print_ratios, time_operation
from conceptscale.baselines.base import import_baseline_module, suppress_output
from conceptscale.baselines.neural import make_baseline, to_neuralforecast
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.jobs import fit_lightgbm
from conceptscale.experiments.protocols import (
    BenchmarkDataset,
    load_public_dataset,
    score_estimator,
    score_forecasts,
    split_dataset,
)
from conceptscale.experiments.runner import job_function
from conceptscale.explain.posthoc import shaptime

SHAPES = {"small": (1_000, 3), "generated": (35_064, 11), "rows": (350_640, 11), "columns": (35_064, 110)}
SIZES = {"saliency": ["station", *SHAPES], "LightGBM": ["station"], "NHITS": ["station"], "TFT": ["station"]}
GRID = [{"part": part, "size": size} for part, sizes in SIZES.items() for size in sizes]


def load_sized_dataset(size: str) -> BenchmarkDataset:
    "Return the data set of `size`: the station, or one of `SHAPES`."
    if size == "station":
        return load_public_dataset("beijing/Aotizhongxin")
    data = generate_hourly_table(*SHAPES[size])
    length = 24 if size == "small" else 96
    return split_dataset(data, "y", list(data.columns[1:]), lookback=length, horizons=(length,))


def get_test_window(dataset: BenchmarkDataset, index: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    "Return the history and the future of one test window."
    origin = dataset.get_test_origins(dataset.horizons[0])[index]
    return dataset.data[origin - dataset.lookback : origin], dataset.data[dataset.known][
        origin : origin + dataset.horizons[0]
    ]


def measure_fit(factory: Callable[..., Any], dataset: BenchmarkDataset, operation: str = "fit") -> tuple[Any, Row]:
    "Return the fitted model, and the row of its fit."
    model = factory(**dataset.get_estimator_arguments(), device="cpu", progress=False)
    return measure_operation(operation, partial(model.fit, dataset.train, dataset.validation), repeat=False)


def measure_scored_fit(factory: Callable[..., Any], dataset: BenchmarkDataset, operation: str) -> tuple[Any, Row]:
    "Return the result of `measure_fit`, with the test MAE in the row."
    model, row = measure_fit(factory, dataset, operation)
    return model, row | {"mae": score_estimator(model, dataset, TEST_STRIDE)["mae"]}


def measure_saliency_forecaster(size: str, directory: Path) -> Iterator[Row]:
    "Measure SaliencyForecaster and ShapTime."
    dataset = load_sized_dataset(size)
    model, fit_row = measure_fit(cs.SaliencyForecaster, dataset)
    yield fit_row
    yield time_operation("predict", model.predict, *get_test_window(dataset))
    yield time_operation("explain", model.explain, *get_test_window(dataset))
    yield time_operation("saliency", model.saliency, dataset.test_rows)
    yield time_operation("ShapTime", shaptime, model, dataset.test_rows, windows=4)


def measure_lightgbm(size: str, directory: Path) -> Iterator[Row]:
    "Measure ConceptForecaster's backtest of every test window, and twenty explanations, beside LightGBM's fit."
    dataset = load_sized_dataset(size)
    baseline = {"baseline": "LightGBM fit"}
    model, fit_row = measure_scored_fit(partial(cs.ConceptForecaster, point_forecast="median"), dataset, "fit")
    yield fit_row | baseline
    windows = [get_test_window(dataset, index) for index in range(0, 160, 8)]
    yield time_operation("twenty explanations", lambda: [model.explain(*frames) for frames in windows]) | baseline
    yield time_operation("backtest", model.backtest, dataset.data, dataset.test_start) | baseline
    import_baseline_module("lightgbm")  # so that the import is not timed
    fit, row = measure_operation("LightGBM fit", partial(fit_lightgbm, dataset, feature_set="covariates"), repeat=False)
    yield row | {"mae": score_forecasts(fit.forecast, dataset, dataset.horizons[0], TEST_STRIDE)["mae"]}


def measure_network(name: str, size: str, directory: Path) -> Iterator[Row]:
    "Measure one of neuralforecast's networks, and ConceptForecaster in the same process."
    dataset = load_sized_dataset(size)
    model, fit_row = measure_scored_fit(partial(cs.ConceptForecaster, point_forecast="median"), dataset, "fit")
    yield fit_row | {"baseline": f"{name} fit"}
    import_baseline_module("neuralforecast")  # so that the import is not timed
    baseline, fit_row = measure_scored_fit(partial(make_baseline, name), dataset, f"{name} fit")
    yield fit_row | {"steps": baseline.steps_, "converged": baseline.converged_}
    if name == "NHITS":
        forecaster, frames = to_neuralforecast(baseline, *get_test_window(dataset))
        for operation in ("predict", "explain"):
            with suppress_output():
                row = time_operation(f"{name} {operation}", getattr(forecaster, operation), **frames)
            yield row
            own_row = time_operation(operation, getattr(model, operation), *get_test_window(dataset))
            yield own_row | {"baseline": row["operation"]}


PARTS: dict[str, Callable[[str, Path], Iterator[Row]]] = {
    "saliency": measure_saliency_forecaster,
    "LightGBM": measure_lightgbm,
    "NHITS": partial(measure_network, "NHITS"),
    "TFT": partial(measure_network, "TFT"),
}


@job_function("speed_networks", version=1)
def run_job(part: str, size: str) -> dict[str, Any]:
    "Measure one part at one size."
    return measure_in_subprocess(partial(PARTS[part], size))


if __name__ == "__main__":
    print_ratios(run_benchmark(run_job, GRID, RESULTS_DIRECTORY))
