"""Coverage of the 80% interval of `predict_total`, on the panels of the suite that `benchmarks.suite` describes."""

import warnings
from typing import Any

import pandas as pd

import conceptscale as cs
from benchmarks import RESULTS_DIRECTORY
from benchmarks.suite import REFIT_INTERVAL, iterate_splits, load_tasks
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.runner import job_function
from conceptscale.forecasters.input_checks import RangeWarning
from conceptscale.forecasters.totals import IncompleteTotalWarning
from conceptscale.metrics import compute_coverage

MAX_ORIGINS = 4
GROUP_SIZE = 10  # the sum of all series gives few test values, so arbitrary groups of this size are scored too
LONGER_PERIODS = {"h": "D", "D": "W", "W": "MS", "MS": "QS", "QS": "YS", "YS": "YS"}


def forecast_totals(
    model: cs.ConceptForecaster, history: pd.DataFrame, future: pd.DataFrame, by: str | None, freq: str | None
) -> pd.DataFrame:
    "Return the totals with their `actual` values, which are NaN where a row has no target."
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", IncompleteTotalWarning)
        warnings.simplefilter("ignore", RangeWarning)
        totals = model.predict_total(history, future.drop(columns="y"), by, freq)
    period = pd.Grouper(key="ds", freq=freq) if freq else "ds"
    actual = future.groupby([by, period] if by else [period]).y.sum(skipna=False)
    return totals.assign(
        actual=actual.loc[list(zip(totals[by], totals.index, strict=True)) if by else totals.index].array
    )


@job_function("totals", version=1)
def run_job(task: str) -> dict[str, Any]:
    "Score the totals over all series, and over groups and longer periods, at the last origins of `task`."
    settings = load_tasks()[task]
    aggregations = {"all": (None, None), "groups": ("group", LONGER_PERIODS.get(settings["freq"].split("-")[0], "D"))}
    totals: dict[str, list[pd.DataFrame]] = {name: [] for name in aggregations}
    for index, split in enumerate(list(iterate_splits(settings))[-MAX_ORIGINS:]):
        history, future = (rows.assign(group=rows.groupby("unique_id").ngroup() // GROUP_SIZE) for rows in split)
        if index % REFIT_INTERVAL == 0:
            arguments = {name: settings[name] for name in ("known", "horizon", "country")}
            model = cs.ConceptForecaster("y", past=[], series="unique_id", progress=False, **arguments).fit(history)
        for name, (by, freq) in aggregations.items():
            totals[name].append(forecast_totals(model, history, future, by, freq))
    scores = {}
    for name, parts in totals.items():
        rows = pd.concat(parts).dropna()
        scores[f"covered_{name}"] = 100 * compute_coverage(rows["actual"], rows["y-lo-80"], rows["y-hi-80"])
        scores[f"count_{name}"] = len(rows)
    return scores


GRID = [
    {"task": name} for name, task in load_tasks().items() if next(iterate_splits(task))[1]["unique_id"].nunique() > 1
]

if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
