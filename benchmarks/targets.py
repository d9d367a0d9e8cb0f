"""The project's targets, evaluated on the stored benchmark results and rendered as Markdown for the documentation."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from benchmarks import RESULTS_DIRECTORY, STATIONS, crossscalenet, speed, speed_networks
from benchmarks.timing import ROOT, compare_with_baselines
from conceptscale.experiments.benchmarking import tabulate_records
from conceptscale.experiments.gallery import render_markdown_table
from conceptscale.experiments.runner import Store
from conceptscale.experiments.tables import NOT_RUN, load_published_table

SUITE_BASELINES = ("Chronos-2", "ETS", "LightGBM", "Prophet")
OWN_ESTIMATORS = ["ConceptForecaster", "SaliencyForecaster", "ConceptTS"]
WEATHER_ONLY = "beijing/Aotizhongxin:weather"
MAX_SCALING_FACTOR = 12  # of time or memory, for ten times the rows, columns or series
SCALING_STEPS = {  # the benchmark, the part, a size, and ten times that size
    "rows": [
        ("speed", "hourly", "year", "rows"),
        ("speed", "calendar", "8", "80"),
        ("speed_networks", "saliency", "generated", "rows"),
    ],
    "columns": [("speed", "hourly", "year", "columns"), ("speed_networks", "saliency", "generated", "columns")],
    "series": [("speed", "panel", "100", "1000"), ("speed", "panel", "1000", "10000"), ("speed", "sales", "10", "100")],
}
FAITHFULNESS_COMPARISON_COUNT = 12  # 2 scores, 3 fractions of the lags, and 2 other rankings
SALIENCY_MSE_BOUNDS = {
    "ETTh1": 0.435,
    "ETTh2": 0.368,
    "ETTm1": 0.376,
    "ETTm2": 0.270,
    "weather": 0.238,
    "exchange": 0.354,
    "beijing-pm25": 0.623,
}


def format_number(value: float, digits: int = 3) -> str:
    "Format `value` with `digits` significant digits, or as `NOT_RUN` if it is NaN."
    if pd.isna(value):
        return NOT_RUN
    decimals = 0 if isinstance(value, int) else digits - 1 - int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{value:,.{max(0, decimals)}f}"


def _format_pair(first: float, second: float, digits: int = 3, unit: str = "") -> str:
    "Format the two terms of a ratio; an empty string if they were not measured."
    return "" if pd.isna(first) else f"{format_number(first, digits)}{unit} and {format_number(second, digits)}{unit}"


def _render_rows(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [[format_number(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return render_markdown_table(pd.DataFrame(cells, columns=header))


@dataclass(frozen=True)
class Target:
    "A measured `value`, the `bound` that the project set itself, and a `comparison` to show beside them."

    measure: str
    value: float
    bound: float
    comparison: str = ""
    run_count: int = 0
    higher_is_better: bool = False

    @classmethod
    def from_mean(
        cls, measure: str, values: pd.Series, bound: float, comparison: str = "", higher_is_better: bool = False
    ) -> Target:
        "Return the target for the mean of `values`."
        return cls(measure, values.astype(float).mean(), bound, comparison, values.count(), higher_is_better)

    @property
    def verdict(self) -> str:
        if pd.isna(self.value) or pd.isna(self.bound):
            return NOT_RUN
        return "met" if (self.value >= self.bound if self.higher_is_better else self.value <= self.bound) else "missed"

    def format_cells(self) -> list[str]:
        "Return the measure, value, bound, verdict, comparison and run count."
        bound = "" if pd.isna(self.bound) else f"{'≥' if self.higher_is_better else '≤'}\u00a0{self.bound:,.4g}"
        verdict = "**missed**" if self.verdict == "missed" else self.verdict
        value = format_number(self.value, digits=3 if self.value < 10 else 4)
        return [self.measure, value, bound, verdict, self.comparison, str(self.run_count)]


def load_rows(name: str, columns: str = "", **filters: Any) -> pd.DataFrame:
    "Return a benchmark's rows that equal `filters`. Any of the space-separated `columns` that is absent is NaN."
    table = tabulate_records(Store(RESULTS_DIRECTORY).load_all(name))
    table = table.reindex(columns=list(dict.fromkeys([*table.columns, *columns.split(), *filters])))
    return table[(table[list(filters)] == pd.Series(filters, dtype=object)).all(axis=1)]


def render_provenance(*names: str) -> str:
    "List each benchmark's command, and the hardware and versions of its stored rows."
    lines = []
    for name in names:
        groups = load_rows(name).groupby(["cpu", "gpu", "threads", "workers"], dropna=False)["versions"]
        lines.append(f"- `make bench-{name}`{'' if groups.ngroups else f': {NOT_RUN}'}")
        for (cpu, gpu, threads, workers), versions in groups:
            hardware = f"{gpu} with {cpu}" if pd.notna(gpu) else cpu
            concurrency = f"jobs at a time: {workers:.0f}; threads each: {threads:.0f}"
            lines.append(f"    - {len(versions)} of its rows on {hardware}; {concurrency}; {max(versions, key=len)}")
    return "\n".join(lines)


def _get_best_published(table: int, station: str) -> tuple[float, str]:
    best = load_published_table("conceptts", table).query(f"dataset == 'beijing/{station}'").nsmallest(1, "mae").iloc[0]
    return best["mae"], f"{best['mae']:.2f}, best published ({best['model']})"


def load_measured_errors(table: int) -> pd.DataFrame:
    "Return the MAE that was measured here for a table of the ConceptTS paper, by data set and model."
    rows = pd.read_csv(ROOT / f"figures/conceptts/table_{table}.csv")
    return rows.query("metric == 'mae'").pivot(index="dataset", columns="model", values="ours")


def _describe_strongest_baseline(table: int, datasets: Sequence[str]) -> str:
    errors = load_measured_errors(table).loc[list(datasets)].drop(columns=OWN_ESTIMATORS)
    return f"{errors.min(axis=1).mean():.2f}, strongest baseline run here"


def compute_geometric_mean(values: pd.Series) -> float:
    "Return the geometric mean of `values`, or NaN if there are none."
    return math.exp(values.astype(float).map(math.log).mean())


def _load_suite_rows() -> pd.DataFrame:
    rows = load_rows("suite", "task mase sql rmsse cover80 test_values cpu_seconds")
    names = [f"{method} {measure}" for method in SUITE_BASELINES for measure in ("mase", "sql")]
    return rows.reindex(columns=list(dict.fromkeys([*rows.columns, *names]))).set_index("task").sort_index()


def evaluate_suite() -> Iterator[Target]:
    rows = _load_suite_rows()
    for measure, label, bound in (("mase", "MASE", 0.93), ("sql", "Quantile loss", 0.945)):
        ratios = {
            name: compute_geometric_mean(rows[f"{name} {measure}"] / rows[f"Chronos-2 {measure}"])
            for name in SUITE_BASELINES[1:]
        }
        comparison = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items() if pd.notna(ratio))
        value = compute_geometric_mean(rows[measure] / rows[f"Chronos-2 {measure}"])
        yield Target(f"{label} over Chronos-2's, on a suite of real tables", value, bound, comparison, len(rows))
    mase_ratios = (rows["mase"] / rows["Chronos-2 mase"]).astype(float)
    yield Target(
        "MASE over Chronos-2's, worst task",
        mase_ratios.max(),
        1.15,
        mase_ratios.idxmax() if len(rows) else "",
        len(rows),
    )
    coverage = 100 * rows["cover80"].astype(float)
    comparison = f"{coverage.mean():.1f}% covered" if len(rows) else ""
    yield Target("Mean coverage of the 80% interval, points off", abs(coverage.mean() - 80), 3, comparison, len(rows))
    large = coverage[rows["test_values"] >= 100]
    yield Target(
        "Lowest coverage of a task with 100 test values, %", large.min(), 65, "", len(large), higher_is_better=True
    )
    yield Target("Highest coverage of such a task, %", large.max(), 92, "", len(large))


def render_suite_details() -> str:
    rows = _load_suite_rows()
    columns = {
        "MASE over Chronos-2's": rows["mase"] / rows["Chronos-2 mase"],
        "Quantile loss over Chronos-2's": rows["sql"] / rows["Chronos-2 sql"],
        "Coverage, %": 100 * rows["cover80"],
        "CPU seconds": rows["cpu_seconds"],
    }
    return _render_rows(["Task", *columns], pd.DataFrame(columns).astype(float).itertuples())


def evaluate_explanations() -> Iterator[Target]:
    generated = load_rows("components", "error peer_error noise_share", case="generated")
    ratios = generated["error"] / generated["peer_error"]
    comparison = f"lower on {(ratios < 1).sum()} of {len(ratios)} generated tables" if len(ratios) else ""
    yield Target(
        "Error of the components, over Prophet's", compute_geometric_mean(ratios), 0.7, comparison, len(ratios)
    )
    shares = load_rows("components", "noise_share")["noise_share"].astype(float)
    yield Target("Importance given to noise columns, %, at worst", shares.max(), 1, "", len(shares))
    real = load_rows("components", "seed_change has_decoder", case="real")
    comparison = f"{real['has_decoder'].astype(bool).sum()} of the tables have a decoder" if len(real) else ""
    yield Target(
        "Change of the components between seeds, %, at worst",
        real["seed_change"].astype(float).max(),
        10,
        comparison,
        len(real),
    )
    totals = load_rows("totals", "covered_all covered_groups")
    for column, label in (("covered_all", "all series"), ("covered_groups", "groups and longer periods")):
        coverage = totals[column].astype(float)
        comparison = (
            f"{coverage.mean():.0f}% covered; by task {coverage.min():.0f} to {coverage.max():.0f}%"
            if len(totals)
            else ""
        )
        yield Target(
            f"80% interval of a total over {label}, points off", abs(coverage.mean() - 80), 10, comparison, len(totals)
        )


def _load_station_rows(future_aware: bool) -> dict[str, pd.DataFrame]:
    columns = "mae mae_observed concepts fit_seconds peak_mb"
    return {
        name: load_rows("concept_forecaster", columns, station=name, future_aware=future_aware) for name in STATIONS
    }


def evaluate_concept_forecaster() -> Iterator[Target]:
    for table, future_aware in ((1, True), (2, False)):
        errors = [runs["mae"].astype(float).mean() for runs in _load_station_rows(future_aware).values()]
        published = [_get_best_published(table, station)[0] for station in STATIONS]
        strongest = _describe_strongest_baseline(table, [f"beijing/{station}" for station in STATIONS])
        comparison = f"{strongest}; {sum(published) / len(STATIONS):.2f}, best published"
        run_count = sum(map(pd.notna, errors))
        if future_aware:
            measure = "MAE of PM2.5 at three Beijing stations, future-aware, µg/m³"
            yield Target(measure, sum(errors) / len(STATIONS), 10.3, comparison, run_count)
        else:
            ratio = sum(error / best for error, best in zip(errors, published, strict=True)) / len(STATIONS)
            yield Target(
                "The same from the look-back only, over the best published", ratio, 0.95, comparison, run_count
            )


def render_beijing_details() -> str:
    headers = {
        "mae_observed": "MAE on observed values",
        "concepts": "Concepts",
        "fit_seconds": "Fit, s",
        "peak_mb": "Peak MB",
    }
    rows = [
        [f"{name}, {setting}", *runs[list(headers)].astype(float).mean()]
        for setting, future_aware in (("future-aware", True), ("look-back only", False))
        for name, runs in _load_station_rows(future_aware).items()
    ]
    return _render_rows(["Station", *headers.values()], rows)


def _evaluate_mae_ratio(case: str, dataset: str, baseline: str, bound: float) -> Target:
    runs = load_rows("real_work", "mae peer_mae true_share", case=case, dataset=dataset)
    comparison = _format_pair(runs["mae"].mean(), runs["peer_mae"].mean())
    if runs["true_share"].count():
        comparison += f"; {runs['true_share'].mean():.0%} of the top concepts read only true cells"
    return Target.from_mean(f"MAE over {baseline}'s, {dataset}", runs["mae"] / runs["peer_mae"], bound, comparison)


def evaluate_real_work() -> Iterator[Target]:
    periodic = [_evaluate_mae_ratio("periodic", name, "LightGBM", 1) for name in ("bike", "epf/NP", "epf/PJM")]
    yield from periodic
    mean_ratio = sum(target.value for target in periodic) / len(periodic)
    yield Target(
        "MAE over LightGBM's, mean of bike, NP and PJM",
        mean_ratio,
        0.94,
        run_count=sum(target.run_count for target in periodic),
    )
    for name in ("SYN5", "SYN6", "SYN7"):
        yield _evaluate_mae_ratio("delayed", name, "SaliencyForecaster", 1.5)
    pooled = load_rows("real_work", "mae peer_mae", case="stations")
    yield Target.from_mean(
        "MAE of three stations as one model, over three models'", pooled["mae"] / pooled["peer_mae"], 1
    )
    panels = load_rows("real_work", "series fit_seconds peak_mb", case="many_series")
    largest = panels[panels["series"] == 500]
    yield Target.from_mean("Peak memory of 500 series, MB", largest["peak_mb"], 4000)
    seconds_per_series = (panels["fit_seconds"] / panels["series"]).groupby(panels["series"]).mean()
    growth = seconds_per_series.iloc[-1] / seconds_per_series.iloc[0] if len(seconds_per_series) > 1 else math.nan
    seconds = f"{format_number(largest['fit_seconds'].mean())} s for 500" if len(largest) else ""
    yield Target("Time to fit a series among 500, over that among fewer", growth, 1, seconds, len(panels))


def evaluate_intervals() -> Iterator[Target]:
    for name in (*(f"beijing/{station}" for station in STATIONS), "bike"):
        columns = "covered_80 covered_90 top_quarter_80 top_quarter_90"
        runs = load_rows("intervals", columns, estimator="ConceptForecaster", data=name, future_aware=True)
        for column, subset, bound in (("covered", "all forecasts", 5), ("top_quarter", "the highest quarter", 10)):
            coverage = {level: runs[f"{column}_{level}"].astype(float).mean() for level in (80, 90)}
            error = max(abs(percent - level) for level, percent in coverage.items())
            comparison = f"{coverage[80]:.1f}% and {coverage[90]:.1f}% covered" if len(runs) else ""
            yield Target(f"Points off, {name.removeprefix('beijing/')}, {subset}", error, bound, comparison, len(runs))


def _load_paper_errors(table: int, model: str, index: str) -> pd.DataFrame:
    "Return the MAE rows of `model` in a table of the ConceptTS paper, with the `run_count` of each."
    rows = pd.read_csv(ROOT / f"figures/conceptts/table_{table}.csv", dtype={"seeds": str})
    rows = rows[(rows["model"] == model) & (rows["metric"] == "mae")].set_index(index)
    return rows.assign(run_count=rows["seeds"].fillna("").str.split().str.len())


def evaluate_conceptts() -> Iterator[Target]:
    datasets = [f"beijing/{station}" for station in STATIONS]
    for table, setting in enumerate(("future-aware", "look-back only"), 1):
        rows = _load_paper_errors(table, "ConceptTS", "dataset").loc[datasets]
        for station, row in zip(STATIONS, rows.itertuples(), strict=True):
            comparison = f"{row.published:.2f}, published"
            yield Target(f"MAE, {setting}, {station}", row.ours, 1.05 * row.published, comparison, row.run_count)
    for table, setting, model, baseline in (
        (2, "look-back only", "ConceptTS", "training median"),
        (1, "future-aware", "ConceptForecaster", "ConceptTS"),
    ):
        runs, baseline_runs = (_load_paper_errors(table, name, "dataset").loc[datasets] for name in (model, baseline))
        mae, baseline_mae = (frame["ours"].mean(skipna=False) for frame in (runs, baseline_runs))
        comparison = f"{format_number(baseline_mae, 4)}: {baseline}, run here"
        yield Target(f"{model}'s mean MAE, {setting}", mae, baseline_mae, comparison, runs["run_count"].sum())
    errors = _load_paper_errors(4, "ConceptTS", "intervention")
    ratio, published_ratio = (errors[name]["flip"] / errors[name]["baseline"] for name in ("ours", "published"))
    measure = "Error with flipped concepts, over the usual"
    yield Target(measure, ratio, 4, f"{published_ratio:.1f}, published", errors["run_count"]["flip"], True)
    speedups = load_rows("conceptts", "speedup", experiment="throughput")["speedup"]
    yield Target.from_mean("Training speed, over a plain transcription's", speedups, 2.5, higher_is_better=True)
    seconds = load_rows("conceptts", "fit_seconds", experiment="two_cores")["fit_seconds"]
    yield Target.from_mean("Minutes to fit a station on the CPU", seconds / 60, 10)


def _evaluate_mean_mse(name: str, bounds: dict[str, float]) -> Iterator[Target]:
    published = crossscalenet.load_published_means()["mse"]
    rows = load_rows(name)
    means = crossscalenet.compare_with_published(rows) if len(rows) else pd.DataFrame(columns=["mse", "seeds"])
    for dataset, row in means.reindex(sorted(crossscalenet.HORIZONS)).fillna({"seeds": 0}).iterrows():
        comparison = f"{published[dataset]:.3f}, published for CrossScaleNet"
        yield Target(f"Mean MSE, {dataset}", row["mse"], bounds[dataset], comparison, int(row["seeds"]))


def evaluate_crossscalenet() -> Iterator[Target]:
    yield from _evaluate_mean_mse("crossscalenet", dict(1.03 * crossscalenet.load_published_means()["mse"]))
    ratios = load_rows("crossscalenet_epoch", "ratio")["ratio"]
    yield Target.from_mean("Time of an epoch, over a plain transcription's", ratios, 0.5)


def evaluate_saliency_accuracy() -> Iterator[Target]:
    yield from _evaluate_mean_mse("saliency_forecaster", SALIENCY_MSE_BOUNDS)
    for dataset, bound in {"ETTh1": 0.372, "ETTh2": 0.287}.items():
        best = load_published_table("crossscalenet", 6).query(f"dataset == '{dataset}' and horizon == 96")["mse"].min()
        runs = load_rows("saliency_forecaster", "mse", dataset=dataset, horizon=96)
        yield Target.from_mean(f"MSE at horizon 96, {dataset}", runs["mse"], bound, f"{best:.3f}, best published")
    yield Target.from_mean(
        "Time to fit, over CrossScaleNet's", load_rows("saliency_cost", "ratio", case="timing")["ratio"], 0.2
    )
    yield Target.from_mean(
        "Peak memory on 862 channels, GB", load_rows("saliency_cost", "peak_gb", case="wide")["peak_gb"], 8
    )


def _evaluate_faithfulness(dataset: str) -> Target:
    "Count the comparisons that the model's own map wins."
    measure = f"Faithfulness comparisons won, of {FAITHFULNESS_COMPARISON_COUNT}, {dataset}"
    runs = load_rows("saliency_faithfulness", dataset=dataset, model="SaliencyForecaster", windows="all")
    if runs.empty:
        return Target(measure, math.nan, FAITHFULNESS_COMPARISON_COUNT, higher_is_better=True)
    scores = runs.groupby(["ranking", "share"])[["sufficiency", "comprehensiveness"]].mean() * [-1, 1]
    wins = sum((scores.loc["own map"] > scores.loc[ranking]).sum().sum() for ranking in ("attention", "random ranking"))
    comparison = "against attention, and a random ranking"
    return Target(
        measure, int(wins), FAITHFULNESS_COMPARISON_COUNT, comparison, runs["seed"].nunique(), higher_is_better=True
    )


def _evaluate_recovery(label: str, bound: float, **filters: Any) -> Target:
    runs = load_rows("saliency_recovery", "precision chance", step=1, **filters)
    comparison = f"{format_number(runs['chance'].mean(), 2)} by chance" if len(runs) else ""
    return Target.from_mean(f"Average precision, {label}", runs["precision"], bound, comparison, higher_is_better=True)


def evaluate_saliency_maps() -> Iterator[Target]:
    for number in range(1, 9):
        yield _evaluate_recovery(f"SYN{number}", 0.98, family="syn", number=number)
    yield _evaluate_recovery("random non-linear structures", 0.9, family="random")
    yield from map(_evaluate_faithfulness, ("beijing-pm25", "ETTh1"))


def render_seed_agreement() -> str:
    runs = load_rows("saliency_agreement", "dataset steps rank_correlation")
    means = runs.pivot_table("rank_correlation", "dataset", "steps", sort=False).reindex(columns=["first", "horizon"])
    rows = means.reset_index().to_numpy().tolist()
    header = ["Rank correlation between seeds", "First step", "Whole horizon"]
    return _render_rows(header, rows) if rows else f"{NOT_RUN.capitalize()}."


def _load_timings(name: str) -> pd.DataFrame:
    return compare_with_baselines(load_rows(name)).set_index(["part", "size", "operation"])


def _evaluate_ratio(
    measure: str, name: str, key: tuple[str, str, str], bound: float, column: str = "cpu_seconds"
) -> Target:
    "Return the target for `column` of the operation `key` in the benchmark `name`, over that of its baseline."
    value, baseline_value = _load_timings(name).reindex([key])[[column, f"baseline_{column}"]].iloc[0]
    comparison = (
        _format_pair(value, baseline_value, 4) if column == "mae" else _format_pair(value, baseline_value, unit=" s")
    )
    return Target(measure, value / baseline_value, bound, comparison, int(pd.notna(value)))


def _evaluate_scaling(dimension: str, column: str, label: str) -> Target:
    growth = {}
    for name, part, size, larger_size in SCALING_STEPS[dimension]:
        values = _load_timings(name)[column]
        for (row_part, row_size, operation), value in values.items():
            is_selected = (row_part, row_size) == (part, size) and not operation.startswith("LightGBM")
            if is_selected and (part, larger_size, operation) in values.index:
                growth[f"`{operation}` ({part}, {larger_size})"] = values[part, larger_size, operation] / value
    worst = max(growth, key=growth.__getitem__, default=None)
    comparison = f"{worst}, of {len(growth)} operations" if worst else ""
    measure = f"Growth of {label} with ten times the {dimension}, at worst"
    return Target(measure, growth[worst] if worst else math.nan, MAX_SCALING_FACTOR, comparison, int(bool(worst)))


def _evaluate_worst(measure: str, ratios: pd.Series, bound: float) -> Target:
    ratios = ratios.astype(float).dropna()
    return Target(measure, ratios.max(), bound, str(ratios.idxmax()) if len(ratios) else "", len(ratios))


def evaluate_speed() -> Iterator[Target]:
    tasks = load_rows("suite", "task cpu_seconds baseline_cpu_seconds").set_index("task")
    ratios = (tasks["cpu_seconds"] / tasks["baseline_cpu_seconds"]).astype(float).dropna()
    measure = "Time on the suite of real tables, quantiles included, over mlforecast's LightGBM"
    yield Target(f"{measure}: geometric mean", compute_geometric_mean(ratios), 1, "", len(ratios))
    yield _evaluate_worst("The same, worst task", ratios, 3)
    stations = load_rows("concept_forecaster", "station fit_cpu_seconds baseline_cpu_seconds", future_aware=True)
    ratios = (stations["fit_cpu_seconds"] / stations["baseline_cpu_seconds"]).set_axis(stations["station"])
    yield _evaluate_worst("`fit` on a Beijing station, over the reference LightGBM's, worst station", ratios, 1)
    measure = "`conceptscale report` on 293 monthly rows, over a Prophet script, whole processes"
    yield _evaluate_ratio(measure, "speed", ("retail", "us_retail", "conceptscale report"), 1.5)
    yield _evaluate_ratio("`explain` over `predict`, on 10,000 series", "speed", ("panel", "10000", "explain"), 3)
    largest = ("panel", "10000", "fit and predict")
    yield _evaluate_ratio("Fit and predict 10,000 daily series, over mlforecast's LightGBM", "speed", largest, 1)
    peak, baseline_peak = _load_timings("speed").reindex([largest])[["peak_mb", "baseline_peak_mb"]].iloc[0] / 1000
    comparison = f"{format_number(baseline_peak)} for LightGBM" if pd.notna(peak) else ""
    yield Target("Peak memory of that, GB", peak, 3, comparison, int(pd.notna(peak)))
    ratios = load_rows("speed_reader", "layout ratio").set_index("layout")["ratio"]
    yield _evaluate_worst("`read_table` over `read_csv` with parsed dates, 100 MB, worst layout", ratios, 1.5)
    for dimension in SCALING_STEPS:
        yield _evaluate_scaling(dimension, "cpu_seconds", "time")
        yield _evaluate_scaling(dimension, "peak_mb", "memory")
    for estimator in speed.SIZES["concurrency"]:
        measure = f"Wall time of two fits of `{estimator}` at once, over one's"
        yield _evaluate_ratio(measure, "speed", ("concurrency", estimator, "two fits at once"), 3, "seconds")


def evaluate_station_speed() -> Iterator[Target]:
    for part, operation, baseline, time_bound, error_bound in (
        ("LightGBM", "backtest", "LightGBM's fit", 1, None),
        ("LightGBM", "twenty explanations", "LightGBM's fit", 1, None),
        ("NHITS", "fit", "NHITS's", 1 / 20, 1),
        ("TFT", "fit", "TFT's", 1 / 50, 1),
        ("NHITS", "predict", "NHITS's", 0.5, None),
        ("NHITS", "explain", "NHITS's", 0.1, None),
    ):
        key = (part, "station", operation)
        yield _evaluate_ratio(f"Time of {operation}, over {baseline}", "speed_networks", key, time_bound)
        if error_bound:
            yield _evaluate_ratio(f"MAE of that fit, over {baseline}", "speed_networks", key, error_bound, "mae")
    yield _evaluate_ratio(
        "MAE of the fit, over LightGBM's", "speed_networks", ("LightGBM", "station", "fit"), 0.9, "mae"
    )


def _render_columns(table: pd.DataFrame, headers: dict[str, str]) -> str:
    "Render the columns of `table` that `headers` names, with a blank for each missing value."
    cells = table.reindex(columns=list(headers)).astype(object).fillna("")
    return (
        _render_rows(list(headers.values()), cells.itertuples(index=False))
        if len(cells)
        else f"{NOT_RUN.capitalize()}."
    )


def render_timings(part: str) -> str:
    "Render every operation of one part of `speed` or `speed_networks`, by size."
    name, sizes = ("speed", speed.SIZES) if part in speed.SIZES else ("speed_networks", speed_networks.SIZES)
    table = _load_timings(name).reset_index().query("part == @part")
    table = table.sort_values("size", key=lambda column: column.map(sizes[part].index), kind="stable")
    headers = {"size": "Size"} if len(sizes[part]) > 1 else {}
    headers |= {"operation": "Operation", "cpu_seconds": "CPU, s", "seconds": "Wall, s", "peak_mb": "Peak MB"}
    headers |= {"ratio": "Ratio", "baseline": "To"} if table["ratio"].notna().any() else {}
    return _render_columns(table, headers | ({"mae": "MAE"} if table["mae"].notna().any() else {}))


def render_reader_timings() -> str:
    headers = {"layout": "Layout", "row_count": "Rows", "column_count": "Columns", "seconds": "CPU, s"}
    table = load_rows("speed_reader", "layout").sort_values("layout")
    return _render_columns(table, headers | {"baseline_seconds": "`read_csv`, s", "ratio": "Ratio"})


_ESTIMATED_SERIES = 1_000_000
_ESTIMATED_WORKERS = 32


def _load_distributed_rows() -> pd.DataFrame:
    return load_rows("distributed", "series step output_mb has_decoder max_difference").sort_values(["series", "step"])


def render_distributed() -> str:
    "Render the time and the memory of each step of the distributed benchmark."
    headers = {
        "seconds": "Seconds",
        "worker_cpu_seconds": "Workers' CPU seconds",
        "client_cpu_seconds": "Client's CPU seconds",
        "worker_peak_mb": "A worker's peak MB",
        "client_peak_mb": "Client's peak MB",
    }
    rows = [
        [
            f"{row['series']:,}",
            row["step"] + (", with a decoder" if row["has_decoder"] is True else ""),
            *(row[column] for column in headers),
            str(row["worker_restarts"]),
            "" if pd.isna(row["max_difference"]) else f"{row['max_difference']:.0e}",
        ]
        for row in _load_distributed_rows().to_dict("records")
    ]
    header = ["Series", "Step", *headers.values(), "Worker restarts", "Largest difference"]
    return _render_rows(header, rows) if rows else f"{NOT_RUN.capitalize()}."


def render_distributed_estimate() -> str:
    "Extrapolate the largest run of the distributed benchmark to a million series."
    table = _load_distributed_rows()
    if table.empty:
        return f"The benchmark that it rests on was {NOT_RUN}."
    fit, forecast = table[table["series"] == table["series"].max()].to_dict("records")
    factor = _ESTIMATED_SERIES / forecast["series"]
    cpu_minutes = factor * forecast["worker_cpu_seconds"] / 60
    rows = [
        ["Input rows", f"{factor * forecast['input_rows'] / 1e6:,.0f} million", "in proportion to the series"],
        ["Workers' CPU time to forecast", f"{cpu_minutes:,.0f} minutes", "likewise: batches are independent"],
        [
            f"Time to forecast on {_ESTIMATED_WORKERS} workers",
            f"{cpu_minutes / _ESTIMATED_WORKERS:,.1f} minutes at best",
            "a core for each; leaves out the network and the scheduler, whose load grows faster than the table",
        ],
        [
            "CPU time to fit",
            f"{(factor * fit['worker_cpu_seconds'] + fit['client_cpu_seconds']) / 60:,.0f} minutes",
            "the workers' two passes grow with the table, and the client's sample does not",
        ],
        ["A worker's memory", "as measured", "partitions and batches have a fixed size; the shuffle uses the disk"],
        ["Output", f"{factor * forecast['output_mb'] / 1e3:,.1f} GB", "in proportion to the series"],
    ]
    return _render_rows([f"From {forecast['series']:,} series", "Estimate", "Assumption"], rows)


type Section = Callable[[], Iterable[Target]]
SECTIONS: dict[str, Section] = {
    "Ordinary tables": evaluate_suite,
    "Explanations and totals": evaluate_explanations,
    "ConceptForecaster on Beijing": evaluate_concept_forecaster,
    "Cycles, delays and many series": evaluate_real_work,
    "Intervals": evaluate_intervals,
    "ConceptTS": evaluate_conceptts,
    "CrossScaleNet": evaluate_crossscalenet,
    "SaliencyForecaster's accuracy": evaluate_saliency_accuracy,
    "SaliencyForecaster's maps": evaluate_saliency_maps,
    "Speed": evaluate_speed,
    "Speed on a Beijing station": evaluate_station_speed,
}


def render_section(section: Section) -> str:
    header = ["Measure", "Ours", "Target", "Verdict", "Beside", "Runs"]
    return _render_rows(header, [target.format_cells() for target in section()])


def count_verdicts() -> pd.DataFrame:
    "Count the targets of each section that were met, missed and not run."
    counts = {
        name: pd.Series([target.verdict for target in section()]).value_counts() for name, section in SECTIONS.items()
    }
    return pd.DataFrame(counts).reindex(["met", "missed", NOT_RUN]).fillna(0).astype(int).T


def render_overview() -> str:
    return _render_rows(["Targets", "Met", "Missed", "Not run"], count_verdicts().itertuples())


def _compare_saliency_with_published() -> Target:
    rows = load_rows("saliency_forecaster")
    means = crossscalenet.compare_with_published(rows)["mse"] if len(rows) else pd.Series(dtype=float)
    published = load_published_table("crossscalenet", 6).query("horizon == 'mean'").groupby("dataset")["mse"].min()
    ratios = (means / published).dropna()
    comparison = f"ETTh1: {format_number(means.get('ETTh1', math.nan))}, against {published['ETTh1']:.3f}, published"
    measure = f"`SaliencyForecaster`'s MSE over the CrossScaleNet paper's best, mean of {len(ratios)} data sets"
    return Target(measure, ratios.mean(), math.nan, comparison)


def render_headline() -> str:
    "Render the README's table: a fixed selection of targets, whatever their verdicts."
    selected = [
        *list(evaluate_suite())[:2],
        next(evaluate_explanations()),
        list(evaluate_real_work())[3],
        *evaluate_concept_forecaster(),
        Target(
            "MAE at one of those stations when only the weather is known, µg/m³",
            load_measured_errors(1).loc[WEATHER_ONLY, "ConceptForecaster"],
            math.nan,
            _describe_strongest_baseline(1, [WEATHER_ONLY]),
        ),
        next(evaluate_speed()),
        _compare_saliency_with_published(),
    ]
    rows = [[*target.format_cells()[:2], target.comparison] for target in selected]
    return _render_rows(["`ConceptForecaster`, unless named", "Ours", "Beside"], rows)
