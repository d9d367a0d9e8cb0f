import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from conceptscale.baselines import neural
from conceptscale.baselines.neural import NETWORKS
from conceptscale.cli import main
from conceptscale.errors import InputError
from conceptscale.experiments.experiment import Experiment
from conceptscale.experiments.gallery import count_verdicts, render_gallery, render_results, write_gallery
from conceptscale.experiments.jobs import _fit_fingerprint, build_naive_jobs, compute_fingerprint, get_baseline_settings
from conceptscale.experiments.profiles import read_profile
from conceptscale.experiments.runner import FINGERPRINT_TOLERANCE, Job, Store, execute_job, job_function
from conceptscale.experiments.tables import (
    MEASURED,
    NO_DATA,
    NOT_RUN,
    STALE,
    load_published_table,
    render_latex,
    summarize_runs,
)
from conceptscale.experiments.verdicts import evaluate_claim, load_artifacts, select_artifacts
from conceptscale.models import concept_decoder
from conceptscale.models.conceptts import loss
from conceptscale.theme import create_figure

ROOT = Path(__file__).parents[1]
CALLS = []
FAULTS = {}


@job_function("level", version=1)
def compute_level(dataset, model, seed):
    CALLS.append(seed)
    if seed in FAULTS:
        raise FAULTS[seed]
    return {"mae": dataset.train[dataset.target].mean() + seed, "curve": np.arange(3) / 7}


JOBS = [Job(compute_level, "lof", {"model": "ConceptTS", "seed": seed}) for seed in range(3)]


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    "Create a temporary repository, with a generated file for LOF and a profile that reads it."
    shutil.copytree(ROOT / "nbs" / "papers", tmp_path / "nbs" / "papers")
    section = '\n[own]\nworkers = 0\nseeds = [0]\ntest_stride = 7\nnever_download = ["*"]\n'
    (tmp_path / "settings.ini").write_text((ROOT / "settings.ini").read_text() + section)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONCEPTSCALE_DATA", str(tmp_path))
    monkeypatch.setenv("CONCEPTSCALE_CACHE", str(tmp_path / "cache"))
    write_lof()
    CALLS.clear()
    FAULTS.clear()


def write_lof(shift=0.0):
    times = pd.date_range("2020-01-01", periods=1500, freq="15min", name="date")
    table = pd.DataFrame(np.random.default_rng(0).random((1500, 22)), times).add_prefix("x")
    table.assign(OT=times.hour + shift).to_csv("LOF.csv")


def make_experiment(**options):
    return Experiment("conceptts", "own", **options)


def write_table(experiment, runs):
    table = summarize_runs(runs, ["dataset", "model"], ["mae"], load_published_table("conceptts", 7))
    experiment.write_table("table_7", table, runs, evaluate_claim(runs, lambda: (runs.mae.mean() < 20, "It is small.")))
    stem = Path("figures/conceptts/table_7")
    return pd.read_csv(stem.with_suffix(".csv")), json.loads(stem.with_suffix(".json").read_text())


def test_an_interrupted_batch_resumes_and_equal_jobs_are_run_once():
    FAULTS[1] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        make_experiment().run(JOBS)
    FAULTS.clear()
    runs = make_experiment().run([*JOBS, replace(JOBS[2], labels={"model": "again"})])
    assert CALLS == [0, 1, 1, 2] and set(runs.status) == {MEASURED}
    assert runs.model[3] == "again" and runs.mae[3] == runs.mae[2] and runs.curve[0] == [0, 1 / 7, 2 / 7]


def test_a_failed_job_loses_no_other_and_is_tried_again():
    FAULTS[0] = MemoryError("out of memory")
    experiment = make_experiment()
    table, record = write_table(experiment, experiment.run(JOBS))
    assert table.status[0] == "only 2 of 3 runs" and table.seeds[0] == "1 2" and record["verdict"] == "not tested"
    with pytest.raises(RuntimeError, match="seed 0: MemoryError: out of memory"):
        experiment.finish()
    FAULTS.clear()
    assert write_table(make_experiment(), make_experiment().run(JOBS))[1]["verdict"] == "holds" and CALLS == [
        0,
        1,
        2,
        0,
    ]


def test_other_data_or_a_corrupt_file_is_not_a_result():
    before = make_experiment().run(JOBS[:1])
    write_lof(shift=1.0)
    assert make_experiment(redraw=True).run(JOBS[:1]).status[0] == NOT_RUN
    assert make_experiment().run(JOBS[:1]).mae[0] == pytest.approx(before.mae[0] + 1)
    (stored,) = Path("figures/runs").iterdir()
    stored.write_text(stored.read_text()[:40])
    assert make_experiment().run(JOBS[:1]).status[0] == MEASURED and CALLS == [0, 0, 0]


def test_a_redraw_trains_nothing_and_needs_no_data():
    table, record = write_table(make_experiment(), make_experiment(redraw=True).run(JOBS))
    assert set(table.status) == {NOT_RUN} and table.ours.isna().all() and not record["runs"] and not CALLS
    write_table(make_experiment(), make_experiment().run(JOBS))
    files = {path: path.read_bytes() for path in Path("figures/conceptts").iterdir()}
    Path("LOF.csv").unlink()
    table, record = write_table(make_experiment(), make_experiment(redraw=True).run(JOBS))
    assert CALLS == [0, 1, 2] and all(path.read_bytes() == content for path, content in files.items())
    first = table.iloc[0]
    assert first.ours_sd == pytest.approx(1) and first.difference == pytest.approx(first.ours - 0.3502)
    assert first.profile == "own" and "cores" in first.hardware and "pandas" in first.versions


def test_a_redraw_keeps_the_more_complete_table_of_another_profile():
    write_table(make_experiment(), make_experiment().run(JOBS))
    other = Experiment("conceptts", "paper", redraw=True)
    runs = other.run([*JOBS, Job(compute_level, "lof", {"model": "ConceptTS", "seed": 9})])
    assert list(runs.status).count(MEASURED) == 3 and write_table(other, runs)[1]["profile"] == "own"


def test_a_missing_file_is_reported_and_is_used_once_it_exists():
    jobs = build_naive_jobs(read_profile("own"), ["lof"])
    Path("LOF.csv").unlink()
    assert set(make_experiment().run(jobs + build_naive_jobs(read_profile("own"), ["traffic"])).status) == {NO_DATA}
    write_lof()
    mae = make_experiment().run(jobs).set_index("model").mae
    assert mae["seasonal naive"] == 0 < mae["naive"] and len(make_experiment().get_dataset("lof").known) == 22


def test_a_figure_has_its_files_and_an_empty_redraw_keeps_it():
    def draw_figure(measured):
        figure, axes = create_figure()
        axes.plot(measured.seed, measured.mae)
        return figure, measured[["seed", "mae"]].assign(name="=cmd()")

    runs = make_experiment().run(JOBS)
    make_experiment().write_figure(
        "figure_2", draw_figure, runs, evaluate_claim(runs, lambda: (False, "It <b>rises</b>."))
    )
    missing = make_experiment(redraw=True).run([Job(compute_level, "lof", {"model": "ConceptTS", "seed": 9})])
    assert make_experiment().write_figure("figure_2", draw_figure, missing, evaluate_claim(missing, None)) is None
    stem = Path("figures/conceptts/figure_2")
    assert stem.with_suffix(".png").read_bytes()[1:4] == b"PNG" and stem.with_suffix(".pdf").read_bytes()[:4] == b"%PDF"
    assert list(pd.read_csv(stem.with_suffix(".csv")).name) == ["'=cmd()"] * 3
    write_table(make_experiment(), runs)
    index = write_gallery().read_text(encoding="utf-8")
    assert "[Table VII: Periodic load](conceptts/12_periodic_load.ipynb): **holds**" in index
    figure_page, table_page = (read_results(name) for name in ("conceptts/figure_2", "conceptts/table_7"))
    parts = ["**Claim.**", "../../figures/conceptts/figure_2.png", r"**Verdict: does not hold.** It \<b\>rises\</b\>."]
    assert sorted(parts, key=figure_page.index) == parts
    assert "| lof | Informer | mae | 0.332 | not run |" in " ".join(table_page.split())
    assert count_verdicts()["not run"] == index.count("**not run**") == len(load_artifacts()) - 2


def read_results(name):
    return "".join(json.loads(select_artifacts([name])[0].notebook.read_bytes())["cells"][1]["source"])


def test_a_change_of_behavior_makes_runs_stale_and_rounding_does_not():
    behavior = [0.5]

    def compute_error(dataset, model, seed):
        CALLS.append(seed)
        return {"mae": behavior[0]}

    job_function("behavior", version=1, fingerprint=lambda settings: list(behavior))(compute_error)
    jobs = [Job(compute_error, "lof", {"model": "ConceptTS", "seed": 0})]
    table, manifest = write_table(make_experiment(), make_experiment().run(jobs))
    assert "fingerprint matches" in table.code[0] and manifest["unverified_count"] == 0
    behavior[0] += 1e-5
    assert make_experiment().run(jobs).status[0] == MEASURED and CALLS == [0]
    behavior[0] = 0.6
    table, manifest = write_table(make_experiment(), make_experiment(redraw=True).run(jobs))
    assert table.status[0] == STALE and table.ours.isna().all() and manifest["verdict"] == "not tested"
    assert make_experiment().run(jobs).mae[0] == 0.6 and CALLS == [0, 0]


def test_a_run_without_a_fingerprint_is_marked():
    table, manifest = write_table(make_experiment(), make_experiment().run(JOBS))
    assert table.code[0] == "no fingerprint" and manifest["unverified_count"] == 3
    store = make_experiment().store
    record = store.load(JOBS[0])
    store.save(JOBS[0], record["checksum"], record | {"moved_from": {"steps": 1}})
    assert make_experiment().run(JOBS).code[0] == "no fingerprint, trained with a lower cap on steps"


def test_a_run_that_lacks_its_fingerprint_is_redrawn_but_trained_again():
    def compute_error(dataset, model, seed):
        CALLS.append(seed)
        return {"mae": len(CALLS)}

    jobs = [Job(job_function("error", version=1)(compute_error), "lof", {"model": "ConceptTS", "seed": 0})]
    make_experiment().run(jobs)
    job_function("error", version=1, fingerprint=lambda settings: [0.5])(compute_error)
    assert make_experiment(redraw=True).run(jobs).mae[0] == 1
    assert make_experiment().run(jobs).mae[0] == make_experiment().run(jobs).mae[0] == 2


def test_a_profile_extends_only_an_earlier_section():
    Path("settings.ini").write_text("[DEFAULT]\na = 0\nb = 0\n[first]\na = 1\n[second]\nextends = first\nc = 2\n")
    assert [read_profile("second")[key] for key in "abc"] == [1, 0, 2]
    Path("settings.ini").write_text("[first]\nextends = first\n")
    with pytest.raises(InputError, match="Name a section that precedes it"):
        read_profile("first")


@pytest.mark.parametrize(
    ("settings", "module", "constant"),
    [
        ({"model": "ConceptTS", "counts": {"forecast": 50}}, loss, "BOUNDARY_WEIGHT"),
        ({"model": "ConceptForecaster"}, concept_decoder, "_SKIP_SCALE"),
        ({"model": "DLinear"}, neural, "DEFAULT_LEARNING_RATE"),
    ],
)
def test_the_fingerprint_is_repeatable_and_detects_a_change(monkeypatch, request, settings, module, constant):
    request.addfinalizer(_fit_fingerprint.cache_clear)
    expected = compute_fingerprint(settings)
    _fit_fingerprint.cache_clear()
    assert compute_fingerprint(settings | {"seed": 2, "steps": 2000}) == pytest.approx(expected, abs=1e-5)
    _fit_fingerprint.cache_clear()
    monkeypatch.setattr(module, constant, 0.5)
    assert np.abs(np.subtract(compute_fingerprint(settings), expected)).max() > FINGERPRINT_TOLERANCE


def test_a_table_over_horizons_has_a_latex_column_for_each_model_and_metric():
    published = load_published_table("crossscalenet", 6).query("dataset == 'ETTh1'")
    runs = published.assign(status=MEASURED, seed=0)
    latex = render_latex(summarize_runs(runs, ["dataset", "horizon", "model"], ["mse", "mae"]))
    rows = [line for line in latex.splitlines() if "0." in line]
    assert len(rows) == 5 and {row.count("&") for row in rows} == {1 + 2 * published.model.nunique()}


def test_generated_data_never_reach_figures_or_a_real_profile():
    with pytest.raises(InputError, match="cannot write to figures/"):
        Experiment("conceptts", "smoke", out="out/../figures/below")
    Experiment("conceptts", "smoke", out="both").run(JOBS)
    Path("LOF.csv").unlink()
    assert set(make_experiment(out="both", redraw=True).run(JOBS).status) == {NO_DATA} and not Path("figures").exists()


def test_a_worker_with_other_code_rejects_the_job():
    with pytest.raises(RuntimeError, match="another version of level"):
        execute_job(JOBS[0], None, JOBS[1].key)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["conceptts/table_40"], "Did you mean 'conceptts/table_4'"), (["--profile", "quik"], "Did you mean 'quick'")],
)
def test_the_command_rejects_a_wrong_name(arguments, message, capsys):
    assert main(["reproduce", *arguments]) == 2 and message in capsys.readouterr().err


def test_the_command_passes_its_parameters_as_text(capfd):
    special_text = '{x}"; open("ran", "w") #'
    options = ["--profile", "own", "--redraw", "--out", special_text, "--scheduler", f"\\{special_text}\n1"]
    assert main(["reproduce", "conceptts/table_4", *options]) == 0
    assert "conceptts/table_4: not tested" in capfd.readouterr().out and not Path("ran").exists()
    assert pd.read_csv(Path(special_text, "conceptts", "table_4.csv")).status.eq(NO_DATA).all()


def test_a_redraw_stores_the_executed_notebook_without_local_paths():
    assert main(["reproduce", "conceptts/table_4", "--profile", "own", "--redraw"]) == 0
    text = select_artifacts(["conceptts/table_4"])[0].notebook.read_text(encoding="utf-8")
    cells = json.loads(text)["cells"]
    (injected,) = (cell for cell in cells if cell["metadata"].get("tags") == ["injected-parameters"])
    assert 'profile = "own"' in "".join(injected["source"]) and str(Path.cwd()) not in text
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("conceptts/table_4: not tested" in "".join(output["text"]) for output in outputs)


def test_each_artifact_has_a_notebook_that_only_papermill_runs():
    assert len(load_artifacts()) == 31 and select_artifacts(["figures/conceptts/table_4.csv"])[0].name == "table_4"
    for artifact in load_artifacts():
        cells = json.loads(artifact.notebook.read_text(encoding="utf-8"))["cells"]
        assert "- skip_exec: true" in "".join(cells[0]["source"])
        assert sum(cell["metadata"].get("tags") == ["parameters"] for cell in cells) == 1
        assert "".join(cells[-1]["source"]).endswith("experiment.finish()")


@pytest.mark.parametrize("artifact", load_artifacts(), ids=str)
def test_each_artifact_is_committed_with_the_runs_behind_it(artifact):
    stem = ROOT / "figures" / str(artifact)
    suffixes = [".csv", ".tex"] if artifact.name.startswith("table") else [".csv", ".png", ".pdf"]
    assert [suffix for suffix in suffixes if not stem.with_suffix(suffix).exists()] == []
    record = json.loads(stem.with_suffix(".json").read_bytes())
    assert not read_profile(record["profile"])["generated"] and bool(record["runs"]) == bool(record["runs_needed"])
    assert [run for run in record["runs"] if not (ROOT / "figures" / "runs" / f"{run}.json").exists()] == []


def test_the_quick_profile_builds_exactly_the_stored_jobs(monkeypatch):
    class JobsCollectedError(Exception):
        pass

    keys = set()

    def collect_jobs(self, jobs, in_process=False):
        keys.update(job.key for job in jobs)
        raise JobsCollectedError

    monkeypatch.setattr(Experiment, "run", collect_jobs)
    for notebook in {artifact.notebook for artifact in load_artifacts()}:
        cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
        parameters, *code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        source = "\n".join([parameters, 'profile = "quick"', "redraw = True", *code])
        if "experiment.run(" in source:
            with pytest.raises(JobsCollectedError):
                exec(source, {})
    manifests = [json.loads((ROOT / "figures" / f"{artifact}.json").read_bytes()) for artifact in load_artifacts()]
    stored_keys = {path.stem for path in (ROOT / "figures" / "runs").glob("*.json")}
    assert keys & stored_keys == {key for manifest in manifests for key in manifest["runs"]}


@pytest.mark.parametrize("profile_name", ["matched", "paper"])
def test_a_baseline_trains_on_as_many_windows_as_any_stored_run_of_the_compared_model(profile_name):
    profile = read_profile(profile_name)
    store = Store(ROOT / "figures" / "runs")
    records = [*store.load_all("concept_run"), *store.load_all("saliency_run")]
    records = [record for record in records if record["settings"]["model"] in ("ConceptTS", "CrossScaleNet")]
    assert records
    for record in records:
        step_count, batch_size = map(int, re.findall(r"\d+", record["result"]["budget"].replace(",", "")))
        dataset = record["dataset"]
        prefixes = ["synthetic" if dataset.startswith("SYN") else "benchmarks", dataset]
        for model in NETWORKS:
            settings = get_baseline_settings(
                profile, model, *(prefixes if record["function"] == "saliency_run" else [])
            )
            if (record["function"], model) != ("concept_run", "ETSformer"):  # it is not in that paper
                limit = settings["steps"] * settings.get("batch_size", 32)
                assert step_count * batch_size <= settings["min_windows"] <= limit, (dataset, model)


def test_the_page_of_verdicts_matches_the_committed_figures():
    cells = json.loads(Path("nbs/papers/index.ipynb").read_text(encoding="utf-8"))["cells"]
    assert ["".join(cell["source"]) for cell in cells] == render_gallery(ROOT / "figures")
    for artifact in load_artifacts():
        assert read_results(str(artifact)) == render_results(artifact.notebook, ROOT / "figures")
