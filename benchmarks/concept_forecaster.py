"""ConceptForecaster on the Beijing stations, under the ConceptTS paper's protocol, with the median as its forecast."""

from importlib import import_module
from typing import Any

from benchmarks import RESULTS_DIRECTORY, STATIONS, TEST_STRIDE
from benchmarks.timing import measure_operation, time_call
from conceptscale.baselines.base import import_baseline_module
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.jobs import fit_lightgbm
from conceptscale.experiments.protocols import load_public_dataset, score_estimator
from conceptscale.experiments.runner import job_function
from conceptscale.forecasters.concept_forecaster import ConceptForecaster

GRID = [
    {"station": station, "future_aware": future_aware, "seed": 0}
    for future_aware in (True, False)
    for station in STATIONS
]


@job_function("concept_forecaster", version=3)
def run_job(station: str, future_aware: bool, seed: int) -> dict[str, Any]:
    "Return the errors, the time and the peak memory of one fit."
    dataset = load_public_dataset(f"beijing/{station}")
    arguments = dataset.get_estimator_arguments(future_aware=future_aware)
    model = ConceptForecaster(**arguments, point_forecast="median", seed=seed, device="cpu", progress=False)
    import_module("conceptscale.forecasters.decoder")  # imports are not timed
    import_baseline_module("lightgbm")
    _, fit = measure_operation("fit", lambda: model.fit(dataset.train, dataset.validation), repeat=False)
    baseline = time_call(lambda: fit_lightgbm(dataset, feature_set="covariates")) if future_aware else (None, None)
    errors = score_estimator(model, dataset, TEST_STRIDE)
    return {
        **{name: errors[name] for name in ("mae", "mae_observed", "rmse")},
        "concepts": len(model.concept_set_),
        "fit_seconds": fit["seconds"],
        "fit_cpu_seconds": fit["cpu_seconds"],
        "baseline_seconds": baseline[0],
        "baseline_cpu_seconds": baseline[1],
        "peak_mb": fit["peak_mb"],
    }


if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
