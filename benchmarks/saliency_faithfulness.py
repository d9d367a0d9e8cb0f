"""Whether SaliencyForecaster's map describes the model, on PM2.5 and ETTh1.

python -m benchmarks.saliency_faithfulness [--workers N] [--only dataset=ETTh1] [--report]

Sufficiency (lower is better) and comprehensiveness (higher is better) rank whole rows of the look-back, as the paper
does, for the whole horizon, on every test window. Integrated gradients is too slow for that, and uses a sample.
CrossScaleNet's attention is scored twice: as a ranking for SaliencyForecaster and, on the sample, for its own model.
"""

import time
from typing import Any

import pandas as pd

from benchmarks import RESULTS_DIRECTORY, SEEDS
from benchmarks.saliency_forecaster import fit_saliency_forecaster
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.protocols import load_public_dataset
from conceptscale.experiments.runner import job_function
from conceptscale.explain.metrics import faithfulness
from conceptscale.explain.posthoc import integrated_gradients
from conceptscale.forecasters.crossscalenet import CrossScaleNet

HORIZONS = {"ETTh1": 96, "beijing-pm25": 24}
SAMPLED_WINDOW_COUNT = 128
GRID = [{"dataset": dataset, "seed": seed} for dataset in HORIZONS for seed in SEEDS]


def _to_rows(scores: pd.DataFrame, **labels: Any) -> list[dict[str, Any]]:
    return [{**labels, **row} for row in pd.DataFrame(scores).reset_index().to_dict("records")]


def measure_faithfulness(dataset: str, seed: int) -> list[dict[str, Any]]:
    "Score each ranking of the lags, and time the saliency map and integrated gradients."
    benchmark = load_public_dataset(dataset)
    horizon = HORIZONS[dataset]
    test_rows = benchmark.test_rows
    model = fit_saliency_forecaster(benchmark, horizon, seed)
    baseline = CrossScaleNet(**benchmark.get_estimator_arguments(horizon), seed=seed, device="cpu", progress=False)
    attention = baseline.fit(benchmark.train, benchmark.validation).saliency(test_rows, step=None)

    integrated_gradients(model, test_rows, windows=1)  # so that importing captum is not timed
    start = time.process_time()
    gradients = integrated_gradients(model, test_rows, step=None, windows=SAMPLED_WINDOW_COUNT)
    gradients_end = time.process_time()
    model.saliency(test_rows, step=None)
    times = {
        "map_ms": 1000 * (time.process_time() - gradients_end) / len(benchmark.get_test_origins(horizon)),
        "integrated_gradients_ms": 1000 * (gradients_end - start) / SAMPLED_WINDOW_COUNT,
    }
    sample_scores = faithfulness(
        model, test_rows, {"integrated gradients": gradients}, windows=SAMPLED_WINDOW_COUNT, seed=seed
    )
    full_scores = faithfulness(model, test_rows, {"attention": attention}, windows=None, seed=seed)
    baseline_scores = faithfulness(baseline, test_rows, windows=SAMPLED_WINDOW_COUNT, seed=seed)
    return [
        *_to_rows(full_scores, model="SaliencyForecaster", windows="all"),
        *_to_rows(baseline_scores, model="CrossScaleNet", windows="few"),
        *_to_rows(sample_scores, model="SaliencyForecaster", windows="few", **times),
    ]


@job_function("saliency_faithfulness", version=2)
def run_job(dataset: str, seed: int) -> dict[str, Any]:
    "Return the rows of `measure_faithfulness`."
    return {"rows": measure_faithfulness(dataset, seed)}


if __name__ == "__main__":
    rows = run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
    for values, index, columns in (
        (["sufficiency", "comprehensiveness"], ["dataset", "model", "windows", "ranking"], "share"),
        (["map_ms", "integrated_gradients_ms"], "dataset", None),
    ):
        if values[0] in rows:
            print(f"\n{rows.pivot_table(values, index, columns).to_string(float_format='{:.3f}'.format)}")
