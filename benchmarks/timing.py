"""Wall time, CPU time and peak memory of calls and of commands, and the environments of peers that need their own."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

from conceptscale.experiments.benchmarking import measure_call, run_in_subprocess

type Row = dict[str, Any]
ROOT = Path(__file__).parents[1]
EXECUTABLE = Path(sys.executable).with_name("conceptscale")
PEER_PACKAGES = {"prophet": ["prophet"], "mlforecast": ["mlforecast", "lightgbm", "pyarrow"]}
MAX_REPEATS = 15
REPEAT_SECONDS = 0.5  # of CPU time, for the repeats of one operation
MAX_WARM_SPEEDUP = 8  # assumed bound on the first call's time over a later call's, to decide whether to repeat it


@cache
def get_peer_python(name: str) -> Path:
    "Return the interpreter of `.venv-NAME`, with `PEER_PACKAGES[name]`. The uv that UV names creates it if necessary."
    directory = ROOT / f".venv-{name}"
    uv = os.environ.get("UV", "uv")
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, directory], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", directory, *PEER_PACKAGES[name]], check=True)
    return directory / ("Scripts" if sys.platform == "win32" else "bin") / "python"


def summarize_calls(operation: str, times: Sequence[tuple[float, float]], peak_mb: float) -> Row:
    "Return the row of `operation`, with the medians of the wall times and the CPU times in `times`."
    seconds, cpu_seconds = map(median, zip(*times, strict=True))
    return {
        "operation": operation,
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "peak_mb": peak_mb,
        "calls": len(times),
    }


def time_call(function: Callable[[], Any]) -> tuple[float, float]:
    "Return the wall time and the CPU time of `function()`."
    start = time.perf_counter()
    cpu_start = time.process_time()
    function()
    return time.perf_counter() - start, time.process_time() - cpu_start


def measure_operation(operation: str, function: Callable[[], Any], repeat: bool = True) -> tuple[Any, Row]:
    "Return the result of `function`, and its row. If it is quick and `repeat` is true, later calls replace the first."
    cpu_start = time.process_time()
    first = measure_call(function)
    first_times = (first.seconds, time.process_time() - cpu_start)
    repeats: list[tuple[float, float]] = []
    expected_seconds = first_times[1] / MAX_WARM_SPEEDUP
    while repeat and len(repeats) < MAX_REPEATS and (len(repeats) + 1) * expected_seconds < REPEAT_SECONDS:
        repeats.append(time_call(function))
        expected_seconds = repeats[-1][1]
    return first.result, summarize_calls(operation, repeats or [first_times], first.peak_mb)


def time_operation(operation: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Row:
    "Return the row of `measure_operation` for `function(*arguments, **keywords)`."
    return measure_operation(operation, partial(function, *arguments, **keywords))[1]


def _get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def time_command(operation: str, *arguments: Any) -> Row:
    "Measure a process and its children from start to exit."
    with tempfile.TemporaryFile() as output:
        cpu_start = _get_child_cpu_seconds()
        process = subprocess.Popen(list(map(str, arguments)), stdout=output, stderr=output)
        measurement = measure_call(process.wait, process.pid)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{operation!r} failed: {output.read().decode(errors='replace')[-2000:]}")
    return summarize_calls(
        operation, [(measurement.seconds, _get_child_cpu_seconds() - cpu_start)], measurement.peak_mb
    )


def time_commands(commands: Mapping[str, Sequence[Any]], call_count: int) -> list[Row]:
    "Measure `commands` in turn, so that each meets the same load. An extra first round writes their bytecode."
    rounds = [[time_command(name, *command) for name, command in commands.items()] for _ in range(1 + call_count)]
    return [
        summarize_calls(name, [(row["seconds"], row["cpu_seconds"]) for row in rows], rows[-1]["peak_mb"])
        for name, *rows in zip(commands, *rounds[1:], strict=True)
    ]


def _collect_rows(measure: Callable[[Path], Iterable[Row]]) -> list[Row]:
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        return list(measure(Path(directory)))


def measure_in_subprocess(measure: Callable[[Path], Iterable[Row]]) -> dict[str, Any]:
    "Return the rows of `measure(temporary_directory)` from a new process, whose memory no earlier job has used."
    return {"rows": run_in_subprocess(partial(_collect_rows, measure))}


def compare_with_baselines(rows: pd.DataFrame) -> pd.DataFrame:
    "Add the measures of each row's `baseline`, an operation of the same part and size, and the ratio of the CPU times."
    keys = ["part", "size", "operation"]
    measures = ["seconds", "cpu_seconds", "peak_mb", "mae"]
    rows = rows.reindex(columns=[*keys, "baseline", *measures])
    rows = rows.astype(dict.fromkeys([*keys, "baseline"], str) | dict.fromkeys(measures, float))
    table = rows.join(rows.set_index(keys)[measures].add_prefix("baseline_"), on=["part", "size", "baseline"])
    return table.assign(ratio=table["cpu_seconds"] / table["baseline_cpu_seconds"])


def print_ratios(results: pd.DataFrame) -> None:
    "Print the operations of `results` that have a baseline."
    table = compare_with_baselines(results).dropna(subset="ratio")
    columns = ["part", "size", "operation", "cpu_seconds", "baseline", "baseline_cpu_seconds", "ratio"]
    if len(table):
        print(f"\n{table[columns].to_string(index=False, float_format='{:.3g}'.format)}")
