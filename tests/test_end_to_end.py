"""From an exported file to a forecast, and the files that remain after a failed write."""

import gzip
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fixtures import make_concepts
from fixtures.make_models import HORIZON, MODEL_DIRECTORY, SMALL_PARAMETERS, make_small_estimator, make_table
from pandas.testing import assert_frame_equal

import conceptscale as cs
from conceptscale import cli
from conceptscale.files import write_atomically
from conceptscale.report.files import resolve_output_paths, write_report

AUTUMN = pd.date_range("2024-10-18", periods=320, freq="h", tz="Europe/Paris", name="time")
CLEAN = make_table(320).set_axis(AUTUMN).replace("clear", "None")
CLEAN = CLEAN.assign(load=(CLEAN.load * 100).round().mask(AUTUMN.isin(AUTUMN[-HORIZON:])))
REPORT_OPTIONS = "--target load --known heat sky --lookback 24 --horizon 8 --set steps=20"


def encode_messy_export(table):
    "A German export: a title, local times newest first, a repeated row, sentinels, padding, UTF-16 and gzip."
    load = table.load.map(lambda value: f"{value:,.0f}".replace(",", "."), na_action="ignore").fillna("n/a")
    rows = table.assign(load=load, heat=table.heat.fillna(-9999), padding=None).iloc[np.r_[:100, 99 : len(table)][::-1]]
    rows.columns = [" Load ", "HEAT", "Sky", "meter", ""]
    text = rows.rename_axis("Datum").to_csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    return gzip.compress(f"Zählerstände\n\n{text};;;;;\n".encode("utf-16"))


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CLEAN.to_parquet("clean.parquet")
    Path("messy.csv.gz").write_bytes(encode_messy_export(CLEAN))
    return tmp_path


@pytest.mark.parametrize("name", SMALL_PARAMETERS)
def test_a_messy_file_gives_the_clean_files_forecast(directory, name):
    def compute_forecast(table):
        history = table[:-HORIZON]
        future = table[-HORIZON:]
        return make_small_estimator(name).fit(history).predict(history, future, levels=[80])

    actual = compute_forecast(cs.read_table("messy.csv.gz", tz="Europe/Paris", encoding="utf-16"))
    expected = compute_forecast(CLEAN)
    assert actual.index.equals(AUTUMN[-HORIZON:])
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_cli_gives_a_messy_file_the_clean_files_forecast(directory, capsys):
    assert cli.main(["report", "messy.csv.gz", "--encoding", "utf-16", *REPORT_OPTIONS.split()]) == 2
    assert "pass the file's time zone as --tz" in capsys.readouterr().err
    assert (
        cli.main(["report", "messy.csv.gz", "--encoding", "utf-16", *REPORT_OPTIONS.split(), "--tz", "Europe/Paris"])
        == 0
    )
    assert cli.main(["report", "clean.parquet", *REPORT_OPTIONS.split()]) == 0
    actual, expected = (pd.read_csv(f"{name}-report-forecast.csv", index_col=0) for name in ("messy", "clean"))
    assert_frame_equal(actual.set_axis(expected.columns, axis=1), expected)
    assert all(note in Path("messy-report.html").read_text("utf-8") for note in ("Merged 1 row", "values of -9999"))


def test_a_column_that_contradicts_the_files_decimal_mark_is_rejected(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("date;y;x\n2024-01-01;4,603;0,5\n2024-01-02;987;1,5\n2024-01-03;642;2\n")
    with pytest.raises(cs.InputError, match=r"'y' has '4,603' beside '987'.*decimal="):
        cs.read_table(path)
    assert list(cs.read_table(path, decimal=",").y) == [4.603, 987, 642]
    path.write_text("date;y;x\n2024-01-01;4,603;0,5\n2024-01-02;999;1,5\n2024-01-03;5;2\n")
    assert list(cs.read_table(path).y) == [4.603, 999, 5]


def test_a_decimal_comma_late_in_the_file_determines_the_mark_of_other_columns(tmp_path):
    table = pd.DataFrame({"y": "4,603", "x": ["0"] * 2999 + ["0,5"]}, pd.date_range("2024", periods=3000, freq="h"))
    table.to_csv(tmp_path / "table.csv", index_label="time")
    assert cs.read_table(tmp_path / "table.csv").iloc[-1].tolist() == [4.603, 0.5]


@pytest.mark.parametrize("rows, freq, window", [(20, "YS", None), (24, "QE", None), (3, "D", 1), (60, "h", 1)])
@pytest.mark.parametrize("pattern", [[0.0], [9.0, 11.0, 10.0], [0.0, 0.0, 0.0, 0.0, 3.0]], ids=str)
def test_a_tiny_table_is_forecast_and_explained(rows, freq, window, pattern):
    table = pd.DataFrame({"y": np.resize(pattern, rows)}, pd.date_range("2000", periods=rows, freq=freq))
    model = cs.ConceptForecaster("y", lookback=window, horizon=window, steps=10, device="cpu").fit(table)
    forecast = model.predict(table).y
    explanation = model.explain(table)
    assert forecast.between(min(pattern) - 2, max(pattern) + 2).all()
    np.testing.assert_allclose(explanation.base + explanation.contributions.sum(axis=1), forecast, atol=1e-6)


def test_a_table_without_times_is_named():
    model = cs.load(MODEL_DIRECTORY / "ConceptForecaster.safetensors")
    with pytest.raises(cs.InputError, match=r"future: No column of times"):
        model.predict(CLEAN[:-HORIZON], CLEAN[-HORIZON:].reset_index(drop=True))


def test_a_stored_concept_set_loads_and_fits():
    stored = cs.ConceptSet.from_json(make_concepts.DIRECTORY / "format_1.json")
    assert stored == make_concepts.CONCEPTS
    assert (
        list(make_small_estimator("ConceptForecaster", concepts=stored).fit(make_table(400)).concepts_.name)
        == stored.names
    )


def test_diagnostics_and_case_studies_are_top_level_attributes():
    assert cs.diagnostics.interventions.__module__ == "conceptscale.forecasters.diagnostics"
    assert cs.case_studies.sweep.__module__ == "conceptscale.forecasters.case_studies"


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    cs.load(MODEL_DIRECTORY / "ConceptForecaster.safetensors").save("~/model")
    assert list(tmp_path.iterdir()) == [tmp_path / "model"] and cs.load("~/model").horizon_ == HORIZON


@pytest.mark.parametrize("large_index", range(3))
def test_a_disk_that_fills_leaves_the_earlier_report_intact(tmp_path, full_disk, large_index):
    paths = resolve_output_paths(tmp_path)
    write_report(paths, "old", CLEAN, CLEAN)
    before = [path.read_bytes() for path in paths]
    contents = ["new", CLEAN[:3], CLEAN[:3]]
    contents[large_index] = pd.concat([CLEAN] * 10) if large_index else "new" * 100_000
    with full_disk(), pytest.raises(OSError, match=rf"too large: .*{paths[large_index].name}'$"):
        write_report(paths, *contents)
    assert [path.read_bytes() for path in paths] == before and len(list(tmp_path.iterdir())) == 3


KILL_SCRIPT = """
import os, signal, sys
from conceptscale.files import write_atomically
with write_atomically(sys.argv[1]) as temporary_path:
    temporary_path.write_text("half of the ne")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_kill_during_a_write_leaves_the_earlier_file_intact(tmp_path):
    (path := tmp_path / "file").write_text("the earlier file")
    assert subprocess.run([sys.executable, "-c", KILL_SCRIPT, path], check=False).returncode == -signal.SIGKILL
    assert path.read_text() == "the earlier file"
    with write_atomically(tmp_path / "other") as temporary_path:
        temporary_path.write_text("a later file")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["file", "other"]


def test_a_write_keeps_the_temporary_file_of_a_write_in_progress(tmp_path):
    with write_atomically(tmp_path / "first") as first:
        first.write_text("1")
        with write_atomically(tmp_path / "second") as second:
            second.write_text("2")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"first": "1", "second": "2"}


MEMORY_LIMIT_SCRIPT = """
import resource, sys
from conceptscale import cli
import conceptscale.report.reporting, conceptscale.forecasters.concept_forecaster
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**31,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
sys.exit(cli.main(["report", sys.argv[1]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_a_mistyped_year_is_rejected_within_limits_on_memory_and_time(tmp_path):
    rows = "".join(f"2024-01-01 00:00:{second:02},{second % 7}\n" for second in range(60))
    (tmp_path / "table.csv").write_text(f"time,y\n{rows}2204-01-01 00:01:00,1\n")  # 5.7 billion seconds later
    result = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, tmp_path / "table.csv"], capture_output=True, text=True, check=False
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "2204" in line and "mistyped" in line
