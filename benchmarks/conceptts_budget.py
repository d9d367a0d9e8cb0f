"""The short schedules from which the quick profile was chosen. No test row is read.

python -m benchmarks.conceptts_budget [--workers N] [--report]
"""

from typing import Any

from benchmarks import RESULTS_DIRECTORY
from benchmarks.conceptts import fit_with_recorded_concepts
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.profiles import read_profile
from conceptscale.experiments.protocols import load_public_dataset
from conceptscale.experiments.runner import job_function

FUTURE_AWARE_GRID = [
    {
        "setting": "future-aware",
        "station": "Aotizhongxin",
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    | {"schedule": "one_cycle", "check_every": steps}
    for steps, batch_size in [(600, 8), (1200, 16), (2000, 16), (4000, 16)]
    for learning_rate in (2e-3, 5e-3)
]
# Look-back-only models overfit quickly, so one station's error is too noisy to choose by.
LOOKBACK_ONLY_GRID = [
    {"setting": "look-back only", "station": station, "steps": 400, "batch_size": 16, "learning_rate": learning_rate}
    | {"schedule": schedule, "check_every": 50}
    for learning_rate, schedule in [(3e-4, "constant"), (2e-3, "one_cycle")]
    for station in read_profile("quick")["stations"]
]


GRID = [*FUTURE_AWARE_GRID, *LOOKBACK_ONLY_GRID]


@job_function("conceptts_budget", version=1)
def run_job(setting: str, station: str, **parameters: Any) -> dict[str, Any]:
    "Return the training statistics, which include the validation error."
    dataset = load_public_dataset(f"beijing/{station}")
    fixed = {"patience": None, "embedding_scale": 1.0}  # the scale was chosen afterwards, under the chosen schedule
    return fit_with_recorded_concepts("ConceptTS", dataset, setting, **fixed, **parameters)[1]


if __name__ == "__main__":
    if len(rows := run_benchmark(run_job, GRID, RESULTS_DIRECTORY)):
        schedule_columns = ["setting", "steps", "batch_size", "learning_rate", "schedule"]
        print(f"\n{rows.groupby(schedule_columns)['validation_error'].mean().round(2).to_string()}")
