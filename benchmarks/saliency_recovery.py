"""How well SaliencyForecaster's map recovers the true (lag, covariate) pairs: SYN1-8, and random non-linear structures.

python -m benchmarks.saliency_recovery [--workers N] [--only family=syn] [--report]

`precision` is the average precision over the covariates' lags, on every test window. `with_target` also counts the
target's own lags, none of which is true. `listed_lags` does not count as true the newest row of a covariate whose next
value matters.
"""

from typing import Any

from benchmarks import RESULTS_DIRECTORY, SEEDS
from benchmarks.saliency_forecaster import fit_saliency_forecaster
from conceptscale.data.synthetic import SYN, generate_random_structure, syn
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.protocols import score_estimator, split_dataset
from conceptscale.experiments.runner import job_function
from conceptscale.explain.metrics import average_precision

LOOKBACK = 96
HORIZON = 24
STRUCTURES = range(100, 110)
GRID = [
    {"family": family, "number": number, "seed": seed}
    for seed in SEEDS
    for family, numbers in {"syn": SYN, "random": STRUCTURES}.items()
    for number in numbers
]


@job_function("saliency_recovery", version=2)
def run_job(family: str, number: int, seed: int) -> dict[str, Any]:
    "`seed` determines the data, the initial weights and, in the random family, the structure."
    synthetic = syn(number, seed) if family == "syn" else generate_random_structure(3 * number + seed)
    dataset = split_dataset(synthetic.data, "y", lookback=LOOKBACK, horizons=(HORIZON,))
    model = fit_saliency_forecaster(dataset, HORIZON, seed)
    errors = score_estimator(model, dataset)
    rows = []
    for step in (1, 12):
        saliency = model.saliency(dataset.test_rows, step)
        truth = synthetic.truth(step, LOOKBACK)
        scores = average_precision(saliency, truth[synthetic.drivers], seed)
        listed_truth = synthetic.truth(step, LOOKBACK, include_unobserved=False)[synthetic.drivers]
        rows.append(
            {
                "step": step,
                "precision": scores["map"],
                "with_target": average_precision(saliency, truth)["map"],
                "listed_lags": average_precision(saliency, listed_truth)["map"],
                "random_ranking": scores["random ranking"],
                "chance": scores["chance"],
                "horizon_mse": errors["mse_standardised"],
            }
        )
    return {"rows": rows}


if __name__ == "__main__":
    if len(rows := run_benchmark(run_job, GRID, RESULTS_DIRECTORY)):
        rows["set"] = ("SYN" + rows["number"].astype(str)).where(rows["family"] == "syn", "random")
        groups = rows.groupby(["step", "set"])
        means = groups[["precision", "with_target", "listed_lags", "random_ranking", "chance"]].mean()
        print(f"\n{means.assign(lowest=groups['precision'].min()).to_string(float_format='{:.3f}'.format)}")
