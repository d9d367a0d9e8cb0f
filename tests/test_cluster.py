import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import conceptscale as cs
from conceptscale.cli import main
from conceptscale.experiments.conceptts import build_concept_job
from conceptscale.experiments.experiment import Experiment
from conceptscale.experiments.profiles import read_profile
from conceptscale.experiments.provenance import THREAD_VARIABLES
from conceptscale.experiments.runner import Job, connect_client, job_function, run_on_cluster
from conceptscale.pipeline import use_scheduler

pytestmark = pytest.mark.cluster
LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@pytest.fixture
def start_process(tmp_path):
    "Start a Dask process in an empty working directory, with no data."
    started = []

    def start_dask(name, *arguments):
        (directory := tmp_path / name).mkdir()
        environment = os.environ | dict.fromkeys(THREAD_VARIABLES, "1") | {"CONCEPTSCALE_DATA": str(directory)}
        command = [sys.executable, "-m", "dask", *arguments, *LOCAL]
        started.append(subprocess.Popen(command, cwd=directory, env=environment))
        return started[-1]

    yield start_dask
    for child in started:
        child.kill()
        child.wait()


@pytest.fixture
def cluster(start_process, tmp_path):
    "The address of a scheduler, and the processes of its two workers by name."
    scheduler_file = tmp_path / "scheduler.json"
    start_process("scheduler", "scheduler", "--port", "0", "--scheduler-file", str(scheduler_file))
    wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}"))
    address = json.loads(scheduler_file.read_text())["address"]
    workers = {
        name: start_process(name, "worker", address, "--name", name, "--no-nanny", "--nthreads", "1") for name in "ab"
    }
    return address, workers


def test_a_killed_worker_changes_no_number(cluster, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as on the workers: the order of a sum depends on it
    address, workers = cluster
    jobs = [build_concept_job(read_profile("smoke"), seed, studies=["interventions"]) for seed in range(4)]
    experiment = Experiment("conceptts", "smoke", scheduler=address, out=str(tmp_path / "cluster"))
    with connect_client(address) as client, ThreadPoolExecutor(1) as background:
        client.wait_for_workers(2)
        names = {
            worker_address: worker["name"] for worker_address, worker in client.scheduler_info()["workers"].items()
        }
        batch = background.submit(experiment.run, jobs)

        def get_busy_workers():
            return [
                worker_address
                for worker_address, keys in client.call_stack().items()
                if any("execute" in key for key in keys)
            ]

        workers[names[wait_until(get_busy_workers)[0]]].kill()
        runs = batch.result()
        assert len(client.scheduler_info()["workers"]) == 1
    serial = Experiment("conceptts", "smoke", out=str(tmp_path / "serial")).run(jobs)
    columns = ["status", "mae", "rmse", "validation_error", "interventions"]
    pd.testing.assert_frame_equal(runs[columns], serial[columns], check_exact=True)
    assert runs.mae.nunique() == 4 and not any((tmp_path / "a").rglob("*.json"))


def test_a_killed_worker_changes_no_forecast(cluster, tmp_path):
    address, workers = cluster
    generator = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=107)
    table = pd.DataFrame({"day": days.repeat(400), "item": np.tile(np.arange(400), 107)})
    table["region"] = pd.Categorical(np.array(["north", "south"])[table["item"] % 2])
    table["promotion"] = 1 * (generator.random(len(table)) < 0.1)
    sold = generator.poisson((1 + table["item"] % 50) * (1 + table.promotion))
    table["sold"] = pd.Series(sold, dtype="Int64").mask(table.day > days[99])
    (tmp_path / "sales").mkdir()
    for index, rows in table.groupby(table.index // 4000):  # every series is in every file
        stored = pa.Table.from_pandas(rows, preserve_index=False).replace_schema_metadata()
        pq.write_table(stored, tmp_path / f"sales/{index:02}.parquet")
    history = table[table.day <= days[99]]
    future = table[table.day > days[99]]
    model = cs.ConceptForecaster("sold", "promotion", [], "item", horizon=7).fit(history[history["item"] < 30])
    model.save(tmp_path / "model")
    expected = model.predict(history, future, [80, 95])

    def assert_equals_expected(forecast):
        pd.testing.assert_frame_equal(forecast.sort_values(["item", "day"]), expected, rtol=1e-7)

    options = ["--model", tmp_path / "model", "--out", tmp_path / "out", "--scheduler", address]
    with connect_client(address) as client, ThreadPoolExecutor(1) as background:
        client.wait_for_workers(2)
        names = {key: worker["name"] for key, worker in client.scheduler_info()["workers"].items()}
        command = background.submit(main, ["forecast", str(tmp_path / "sales"), *map(str, options)])

        def get_forecasting_workers():
            assert not command.done(), command.result()
            has_output = any(tmp_path.glob(".conceptscale-*/*/*.parquet"))
            return [key for key, stacks in client.call_stack().items() if has_output and "_write_batch" in str(stacks)]

        workers[names[wait_until(get_forecasting_workers)[0]]].kill()
        assert not (tmp_path / "out").exists()
        assert command.result() == 0 and len(client.scheduler_info()["workers"]) == 1
    assert_equals_expected(pd.read_parquet(tmp_path / "out/forecast").set_index("day"))
    components = pd.read_parquet(tmp_path / "out/components").set_index(["item", "day"]).sort_index()
    np.testing.assert_allclose(components.sum(axis=1), expected.sold, atol=1e-7)

    partitioned = dd.read_parquet(tmp_path / "sales")  # its integers become floats where a file has missing values
    tables = partitioned[partitioned.day <= days[99]], partitioned[partitioned.day > days[99]]
    forecast = model.predict(*tables, [80, 95])  # defined before there is a client
    with use_scheduler(address):
        assert_equals_expected(forecast.compute())
        totals = model.predict_total(*tables, by="region").compute()
        np.testing.assert_allclose(model.explain(*tables).forecast.sum().compute(), expected.sold.sum())
    expected_totals = model.predict_total(history, future, by="region")
    pd.testing.assert_frame_equal(totals, expected_totals, rtol=1e-7)


def test_the_local_cluster_listens_on_localhost_and_survives_a_failed_job(monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    @job_function("inverse", version=1)
    def compute_inverse(x):
        return {"y": 1 / x, "threads": os.environ["OMP_NUM_THREADS"]}

    jobs = [Job(compute_inverse, None, {"x": x}) for x in (0, 2, 4)]
    environment = dict(os.environ)
    with connect_client(workers=2) as client:
        assert dict(os.environ) == environment
        outcomes = dict(run_on_cluster(client, jobs, {}))
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        sockets = [connection for process in (psutil.Process(), *workers) for connection in process.net_connections()]
    assert dict(os.environ) == environment
    assert 8787 not in {connection.laddr.port for connection in sockets if connection.status == psutil.CONN_LISTEN}
    assert {connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert isinstance(outcomes[jobs[0]], ZeroDivisionError) and outcomes[jobs[2]]["result"]["y"] == 0.25
    assert int(outcomes[jobs[1]]["result"]["threads"]) <= max(1, os.cpu_count() // 2)
    assert not psutil.wait_procs(workers, timeout=30)[1]
