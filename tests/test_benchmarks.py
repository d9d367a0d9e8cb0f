import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from benchmarks import RESULTS_DIRECTORY
from conceptscale.experiments.benchmarking import run_benchmark, tabulate_records
from conceptscale.experiments.runner import Job, Store, job_function

ROOT = Path(__file__).parents[1]
BENCHMARK_NAMES = sorted({path.stem.rpartition("-")[0] for path in RESULTS_DIRECTORY.glob("*.json")})
SCRIPT = """
import multiprocessing, os, signal
from pathlib import Path
from conceptscale.experiments.benchmarking import run_benchmark, run_in_subprocess
from conceptscale.experiments.runner import job_function

def get_pid():
    return os.getpid()

@job_function("squares", version=1)
def run_job(x):
    fault = os.environ.get("FAULT") if x == 1 else None
    if fault == "raise":
        raise RuntimeError("injected fault")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    spawned = multiprocessing.parent_process() is not None
    child_pid = run_in_subprocess(get_pid) if x == 3 and spawned else None
    return {"square": x * x, "pid": os.getpid(), "child_pid": child_pid, "spawned": spawned}

if __name__ == "__main__":
    run_benchmark(run_job, [{"x": x} for x in range(4)], Path(__file__).parent)
"""


@pytest.fixture
def run_script(tmp_path):
    (tmp_path / "squares.py").write_text(SCRIPT)

    def run_with(*arguments, fault=""):
        command = [sys.executable, tmp_path / "squares.py", *arguments]
        environment = {**os.environ, "FAULT": fault, "PYTHONPATH": str(ROOT)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        return result, tabulate_records(Store(tmp_path).load_all("squares")).set_index("x")

    return run_with


def test_killed_run_keeps_its_results_and_resumes(run_script):
    result, before = run_script(fault="kill")
    assert result.returncode != 0 and list(before.index) == [0]
    assert "Not run: 3 of 4" in run_script("--report")[0].stdout
    result, after = run_script()
    assert result.returncode == 0 and list(after.square) == [0, 1, 4, 9]
    assert after.pid[0] == before.pid[0] != after.pid[1]
    _, rerun = run_script("--fresh", "--only", "x=2,3")
    assert list(rerun.pid == after.pid) == [True, True, False, False]


@pytest.mark.parametrize(("workers", "fault"), [(1, "raise"), pytest.param(2, "kill", marks=pytest.mark.cluster)])
def test_failed_job_loses_no_other_result(run_script, workers, fault):
    result, rows = run_script("--workers", str(workers), fault=fault)
    assert result.returncode == 1 and '1 of 4 jobs failed: {"x": 1}' in result.stderr
    assert list(rows.square) == [0, 4, 9] and (rows.spawned == (workers > 1)).all()
    assert rows.threads.between(1, max(1, os.cpu_count() // workers)).all()
    assert rows.versions.str.contains("pandas").all() and (rows.workers == workers).all()
    assert rows.child_pid.count() == (workers > 1) and not (rows.child_pid == rows.pid).any()


def test_out_directory_overrides_the_default_store_without_changing_it(tmp_path):
    calls = []

    @job_function("counter", version=1)
    def count_calls(x):
        calls.append(x)
        return {"call": len(calls)}

    grid = [{"x": 0}, {"x": 1}]
    run_benchmark(count_calls, grid, tmp_path, [])
    rows = run_benchmark(count_calls, grid, tmp_path, ["--fresh", "--only", "x=1", "--out", str(tmp_path / "out")])
    assert list(rows.call) == [3]
    assert list(run_benchmark(count_calls, grid, tmp_path, ["--out", str(tmp_path / "out")]).call) == [1, 3]
    assert list(run_benchmark(count_calls, grid, tmp_path, ["--report"]).call) == [1, 2]


def test_a_stale_result_is_not_reported_and_is_run_again(tmp_path, capsys):
    behavior = [0.5]

    @job_function("behavior", version=1, fingerprint=lambda settings: list(behavior))
    def compute_error():
        return {"mae": behavior[0], "window_mae": behavior * 100}

    run_benchmark(compute_error, [{}], tmp_path, [])
    assert capsys.readouterr().out.count("0.5") == 1
    behavior[0] = 0.6
    assert run_benchmark(compute_error, [{}], tmp_path, ["--report"]).empty
    assert list(run_benchmark(compute_error, [{}], tmp_path, []).mae) == [0.6]


@pytest.mark.parametrize("name", BENCHMARK_NAMES)
def test_every_stored_result_belongs_to_a_job_of_its_grid(name):
    module = import_module(f"benchmarks.{name}")
    grid = module.GRID if hasattr(module, "GRID") else module.build_grid("quick") + module.build_grid("paper")
    if name in ("suite", "totals", "saliency_agreement") and "CONCEPTSCALE_SUITE" not in os.environ:
        pytest.skip("Its grid lists the tasks in the directory CONCEPTSCALE_SUITE.")
    expected_keys = {Job(module.run_job, None, settings).key for settings in grid}
    stored_keys = {
        Job(module.run_job, None, record["settings"]).key for record in Store(RESULTS_DIRECTORY).load_all(name)
    }
    assert stored_keys <= expected_keys & {path.stem for path in RESULTS_DIRECTORY.glob("*.json")}
