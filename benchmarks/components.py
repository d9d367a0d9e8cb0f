"""Whether ConceptForecaster's components are true, ignore noise columns, and are the same for every seed.

The generated tables have known components, and Prophet's are scored beside ours. Prophet runs in an environment of its
own, through the uv that the environment variable UV names. The real tables are read from the directory that
CONCEPTSCALE_SUITE names.
"""

import json
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import holidays
import numpy as np
import pandas as pd
from scipy.signal import lfilter

import conceptscale as cs
from benchmarks import RESULTS_DIRECTORY, SEEDS
from conceptscale.experiments.benchmarking import run_benchmark
from conceptscale.experiments.runner import job_function

PROPHET_SCRIPT = Path(__file__).parents[1] / "tools" / "prophet_components.py"
NOISE_COLUMNS = ["white_noise", "smooth_noise", "noise_flag"]
IMPORTANCE_WINDOWS = 8
REAL_TASKS = ("us_retail", "madrid_transport", "walmart", "orange_juice", "washington_bicycles", "pjm_prices")


class Layout(NamedTuple):
    "The size of a generated table, and the length in days of each cycle that it may have."

    row_count: int
    horizon: int
    cycles: dict[str, float]
    country: str | None = None


LAYOUTS = {
    "h": Layout(24 * 70, 168, {"daily": 1, "weekly": 7}),
    "D": Layout(365 * 4, 56, {"weekly": 7, "yearly": 365.25}, country="US"),
    "W": Layout(52 * 5, 26, {"yearly": 365.25}),
    "MS": Layout(12 * 10, 12, {"yearly": 365.25}),
}


def generate_autoregression(generator: np.random.Generator, row_count: int, coefficient: float) -> np.ndarray:
    "Return a first-order autoregressive process of unit variance."
    innovations = generator.normal(0, np.sqrt(1 - coefficient**2), row_count)
    return np.asarray(lfilter([1], [1, -coefficient], innovations))


def generate_noise_columns(generator: np.random.Generator, row_count: int) -> dict[str, np.ndarray]:
    "Return the values of `NOISE_COLUMNS`."
    white = generator.normal(size=row_count)
    smooth = generate_autoregression(generator, row_count, 0.9)
    flag = 1.0 * (generator.random(row_count) < 0.1)
    return dict(zip(NOISE_COLUMNS, [white, smooth, flag], strict=True))


def generate_seasonality(generator: np.random.Generator, phases: np.ndarray) -> np.ndarray:
    "Return a sum of one to three random harmonics at `phases`, in cycles. One time in five it is zero."
    harmonics = np.arange(1, generator.integers(2, 5))
    amplitudes = generator.uniform(10, 40) / harmonics * (generator.random() < 0.8)
    angles = 2 * np.pi * (phases[:, None] * harmonics + generator.random(len(harmonics)))
    return np.asarray(np.sin(angles) @ amplitudes)


def generate_table(freq: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    "Return a table with a random additive structure, and its true components."
    layout = LAYOUTS[freq]
    generator = np.random.default_rng([seed, list(LAYOUTS).index(freq)])
    row_count = layout.row_count
    times = pd.date_range(end="2024-01-07", periods=row_count, freq=freq, name="ds")
    days = np.asarray((times - times[0]) / pd.Timedelta(days=1))
    progress = days / days[-1]
    slope, slope_change = generator.normal(0, 60, 2)
    truth = {"trend": 500 + slope * progress + slope_change * np.maximum(progress - generator.uniform(0.2, 0.7), 0)}
    for name, length in layout.cycles.items():
        truth[f"{name} seasonality"] = generate_seasonality(generator, days / length)
    if layout.country:
        calendar = holidays.country_holidays(layout.country, years=times.year.unique().tolist())
        effects = {name: generator.normal(-30, 30) for name in sorted(set(calendar.values()))}
        truth["holidays"] = np.array([effects.get(calendar.get(time, ""), 0.0) for time in times])
    covariate = generate_autoregression(generator, row_count, 0.7)
    shapes = [covariate, 2 * np.maximum(covariate - 0.3, 0), 1.5 * np.tanh(1.5 * covariate)]
    truth["temperature"] = generator.uniform(8, 25) * shapes[generator.integers(len(shapes))]
    promotion = 1.0 * (generator.random(row_count) < 0.1)
    truth["promotion"] = generator.uniform(20, 80) * promotion
    components = pd.DataFrame(truth, times)
    noise = generator.uniform(3, 10) * generate_autoregression(generator, row_count, generator.choice([0, 0.5]))
    columns = {"y": components.sum(axis=1) + noise, "temperature": 15 + 6 * covariate, "promotion": promotion}
    return pd.DataFrame(columns | generate_noise_columns(generator, row_count), times), components


def compute_prophet_components(table: pd.DataFrame, layout: Layout) -> tuple[pd.DataFrame, str]:
    "Return Prophet's components over the last horizon of `table`, and its version."
    settings = {"known": list(table.columns[1:]), "horizon": layout.horizon, "country": layout.country}
    command = [
        os.environ.get("UV", "uv"),
        "run",
        "--quiet",
        "--no-project",
        "--isolated",
        "--with",
        "prophet",
        "python",
    ]
    with TemporaryDirectory() as name:
        directory = Path(name)
        table.to_csv(directory / "table.csv")
        (directory / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
        subprocess.run([*command, str(PROPHET_SCRIPT), name], check=True, cwd=directory)
        components = pd.read_csv(directory / "components.csv").set_axis(table.index[-layout.horizon :])
        return components, (directory / "version.txt").read_text(encoding="utf-8")


def group_like_prophet(components: pd.DataFrame, known: list[str], country: str | None) -> pd.DataFrame:
    "Sum the holidays into one column, and all but the seasonalities and the `known` columns into the trend."
    holiday_names = set(holidays.country_holidays(country, years=range(2020, 2025)).values()) if country else set()

    def find_group(name: str) -> str:
        if name in known or name.endswith(" seasonality"):
            return name
        return "holidays" if name in holiday_names else "trend"

    return components.T.groupby(find_group).sum().T


def compute_component_errors(components: pd.DataFrame, truth: pd.DataFrame) -> pd.Series:
    "Return each component's mean absolute error up to a constant. One that either table lacks is zero there."
    errors = components.sub(truth, fill_value=0)
    return (errors - errors.median()).abs().mean()


def compute_noise_share(model: cs.ConceptForecaster, history: pd.DataFrame, start: Any) -> float:
    "Return the share of importance of `NOISE_COLUMNS` in percent, over windows from `start` on."
    shares = model.importance(history, start, windows=IMPORTANCE_WINDOWS).by_variable()
    return float(100 * shares.reindex(NOISE_COLUMNS, fill_value=0).sum())


def score_generated_table(freq: str, seed: int) -> dict[str, Any]:
    "Return the summed errors of our components and of Prophet's, and the noise columns' share."
    layout = LAYOUTS[freq]
    table, truth = generate_table(freq, seed)
    known = list(table.columns[1:])
    history = table[: -layout.horizon]
    future = table[-layout.horizon :]
    model = cs.ConceptForecaster("y", known, horizon=layout.horizon, country=layout.country, progress=False).fit(
        history
    )
    components = group_like_prophet(model.explain(history, future).all_components, known, layout.country)
    peer_components, peer_version = compute_prophet_components(table, layout)
    errors = compute_component_errors(components, truth.loc[future.index])
    return {
        "error": errors.sum(),
        "peer_error": compute_component_errors(peer_components, truth.loc[future.index]).sum(),
        "worst_component": errors.idxmax(),
        "noise_share": compute_noise_share(model, history, history.index[len(history) // 2]),
        "peer_version": peer_version,
    }


def score_real_table(name: str, seed: int) -> dict[str, Any]:
    "Add noise columns to a task of the suite. Return their share, and the components' change between two seeds."
    directory = Path(os.environ["CONCEPTSCALE_SUITE"])
    tasks = json.loads((directory / "tasks.json").read_text(encoding="utf-8"))
    task = next(task for task in tasks if task["name"] == name)
    table = pd.read_csv(directory / f"{name}.csv.gz", parse_dates=["ds"])
    table = table.assign(**generate_noise_columns(np.random.default_rng(seed), len(table)))
    is_future = table.groupby("unique_id").cumcount(ascending=False) < task["horizon"]
    history = table[~is_future]
    arguments = {"series": "unique_id", "time": "ds", "horizon": task["horizon"], "country": task["country"]}
    models = [
        cs.ConceptForecaster("y", [*task["known"], *NOISE_COLUMNS], seed=model_seed, progress=False, **arguments)
        for model_seed in SEEDS[:2]
    ]
    first, second = (model.fit(history).explain(history, table[is_future]).all_components for model in models)
    change = first.sub(second, fill_value=0).abs().sum(axis=None)
    size = (first.abs().sum(axis=None) + second.abs().sum(axis=None)) / 2
    return {
        "noise_share": compute_noise_share(models[0], history, history["ds"].quantile(0.75)),
        "seed_change": 100 * change / size,
        "has_decoder": any(model.decoder_ is not None for model in models),
    }


@job_function("components", version=1)
def run_job(case: str, data: str, seed: int) -> dict[str, Any]:
    "Score the generated table of the frequency `data`, or the suite's task `data`."
    return score_generated_table(data, seed) if case == "generated" else score_real_table(data, seed)


GRID = [
    *({"case": "generated", "data": freq, "seed": seed} for freq in LAYOUTS for seed in SEEDS),
    *({"case": "real", "data": name, "seed": SEEDS[0]} for name in REAL_TASKS),
]

if __name__ == "__main__":
    run_benchmark(run_job, GRID, RESULTS_DIRECTORY)
