"""Each estimator's time to fit and to predict on the CPU and on a GPU, to check what `device="auto"` selects.

python -m benchmarks.devices [--only device=cpu] [--report]

Run it with one worker and an idle GPU. The times exclude the initialization of CUDA, which a process pays once.
"""

from statistics import median
from typing import Any

import torch

import conceptscale as cs
from benchmarks import RESULTS_DIRECTORY
from conceptscale.data.simulated import KNOWN, TARGET, simulate_air
from conceptscale.experiments.benchmarking import measure_call, run_benchmark
from conceptscale.experiments.runner import job_function

# The papers' networks train for a fixed number of steps, so that both devices do the same work.
PARAMETERS: dict[str, dict[str, Any]] = {
    "ConceptForecaster": {},
    "SaliencyForecaster": {},
    "CrossScaleNet": {"epochs": 1, "steps_per_epoch": 500},
    "ConceptTS": {"steps": 200},
}
HORIZON = 24
WARMUP_ROW_COUNT = 600
GRID = [
    {"model": model, "rows": rows, "device": device}
    for device in ("cpu", "cuda")
    for model in PARAMETERS
    for rows in (1500, 30_000)
]


@job_function("devices", version=1)
def run_job(model: str, rows: int, device: str) -> dict[str, Any]:
    "Time one fit on `rows` rows of simulated air quality, after a tiny one, and the median of five forecasts."
    air = simulate_air(rows + HORIZON)
    history = air[:rows]
    arguments = {"known": KNOWN, "lookback": 96, "horizon": HORIZON, "device": device, "progress": False}
    warmup_budget = {"epochs": 1, "steps_per_epoch": 2} if model == "CrossScaleNet" else {"steps": 2}
    getattr(cs, model)(TARGET, **arguments, **warmup_budget).fit(air[:WARMUP_ROW_COUNT])
    estimator = getattr(cs, model)(TARGET, **arguments, **PARAMETERS[model])
    fit_seconds = measure_call(lambda: estimator.fit(history)).seconds
    predict_seconds = [measure_call(lambda: estimator.predict(history, air[rows:])).seconds for _ in range(5)]
    return {"fit_seconds": fit_seconds, "predict_ms": 1000 * median(predict_seconds)}


if __name__ == "__main__":
    grid = [settings for settings in GRID if settings["device"] == "cpu" or torch.cuda.is_available()]
    run_benchmark(run_job, grid, RESULTS_DIRECTORY)
