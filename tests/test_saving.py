"""Model files: earlier formats, corrupt and inconsistent files, and failed saves."""

import errno
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
from fixtures.make_models import (
    HORIZON,
    LOOKBACK,
    MODEL_DIRECTORY,
    SMALL_PARAMETERS,
    STRUCTURAL_TASKS,
    compute_results,
    make_small_estimator,
    make_table,
)
from hypothesis import example, given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import conceptscale as cs
from conceptscale.forecasters.serialization import FORMAT_VERSION, read_model, write_model


def read_expected(directory):
    "The history and future that go with a directory's models, and each one's forecast."
    expected = json.loads((directory / "expected.json").read_text())
    times = pd.date_range(expected["start"], periods=LOOKBACK + HORIZON, freq="h", name="time")
    past_times, future_times = (section.tz_convert("Europe/Paris") for section in (times[:LOOKBACK], times[LOOKBACK:]))
    forecasts = {name: pd.DataFrame(columns, future_times) for name, columns in expected["forecasts"].items()}
    return (pd.DataFrame(expected["history"], past_times), pd.DataFrame(expected["future"], future_times)), forecasts


INPUTS = read_expected(MODEL_DIRECTORY)[0]
FIXTURE_PATH = MODEL_DIRECTORY / "ConceptForecaster.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite_model(source, path, modify):
    "A copy of a model file with a valid checksum, after `modify(description, weights)`."
    description, weights = read_model(source)
    modify(saved := json.loads(description), weights)
    write_model(path, saved, weights)
    return path


@pytest.mark.parametrize(
    "directory", [MODEL_DIRECTORY, *sorted(MODEL_DIRECTORY.glob("format_*"))], ids=lambda directory: directory.name
)
@pytest.mark.parametrize("name", SMALL_PARAMETERS)
def test_a_fixture_gives_its_stored_forecast(name, directory, path):
    model = cs.load(directory / f"{name}.safetensors")
    inputs, forecasts = read_expected(directory)
    assert type(model).__name__ == name
    model.save(path)
    for loaded in (model, cs.load(path)):
        assert_frame_equal(loaded.predict(*inputs, levels=[80]), forecasts[name], rtol=1e-4, check_freq=False)


@pytest.mark.parametrize("name", STRUCTURAL_TASKS)
def test_a_structural_fixture_gives_its_stored_forecast_and_components(name, path):
    directory = MODEL_DIRECTORY / "format_4" / "structural"
    table, expected = (
        pd.read_csv(directory / f"{name}_{kind}.csv", index_col=0, parse_dates=True) for kind in ("table", "results")
    )
    model = cs.load(directory / f"{name}.safetensors")
    model.save(path)
    for loaded in (model, cs.load(path)):
        results = compute_results(loaded, table[: -len(expected)], table[-len(expected) :])
        assert_frame_equal(results, expected, atol=0.01, check_freq=False, check_names=False, check_like=True)


@pytest.mark.parametrize("name", ["", "format_1", "format_2", "format_3"])
def test_a_concept_forecaster_without_a_structure_explains_its_stored_forecast(name, path):
    inputs, forecasts = read_expected(MODEL_DIRECTORY / name)
    model = cs.load(MODEL_DIRECTORY / name / "ConceptForecaster.safetensors")
    model.save(path)
    explanation = model.explain(*inputs)
    assert model.structure_ is None and cs.load(path).structure_ is None
    total = explanation.base + explanation.contributions.sum(axis=1)
    assert total.to_numpy() == pytest.approx(forecasts["ConceptForecaster"]["load"].to_numpy(), rel=1e-4)
    assert_frame_equal(cs.load(path).explain(*inputs).contributions, explanation.contributions)


def test_a_file_from_another_machines_gpu_opens_here(path):
    model = cs.load(rewrite_model(FIXTURE_PATH, path, lambda saved, _: saved["parameters"].update(device="cuda:7")))
    assert_frame_equal(model.predict(*INPUTS), cs.load(FIXTURE_PATH).predict(*INPUTS), rtol=2e-3)
    with pytest.raises(cs.InputError, match=r"^This machine has no device"):
        cs.load(path, device="cuda:99")


def test_weights_of_any_layout_survive_a_round_trip(path):
    shared = torch.arange(12.0).view(3, 4)
    weights = {"a": shared, "b": shared.T, "c": shared[:1, 0], "d": torch.empty(0, 3), "e": torch.tensor(True)}
    write_model(path, {}, weights | {"f": shared.bfloat16()})
    torch.testing.assert_close(read_model(path)[1], weights | {"f": shared.bfloat16()})


@given(fraction=st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_rejected(tmp_path_factory, fraction):
    path = tmp_path_factory.mktemp("cut") / "model"
    content = FIXTURE_PATH.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(cs.InputError, match="truncated"):
        cs.load(path)


@given(fraction=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
@example(fraction=0.9999, bit=1)  # in a boolean
def test_a_flipped_bit_is_rejected(tmp_path_factory, fraction, bit):
    path = tmp_path_factory.mktemp("flipped") / "model"
    content = bytearray(FIXTURE_PATH.read_bytes())
    content[int(fraction * len(content))] ^= 1 << bit
    path.write_bytes(content)
    with pytest.raises(cs.InputError, match=r"damaged|truncated|not a conceptscale|version"):
        cs.load(path)


class MakesDirectory:
    def __init__(self, directory):
        self.directory = directory

    def __reduce__(self):
        return os.mkdir, (str(self.directory),)


def test_foreign_files_are_rejected_and_never_run(path, tmp_path):
    torch.save(MakesDirectory(tmp_path / "ran"), path)
    others = [
        pickle.dumps(MakesDirectory(tmp_path / "ran")),
        b"time,load\n1,2\n",
        safetensors.torch.save({"w": torch.eye(2)}),
    ]
    for content in [path.read_bytes(), *others]:
        path.write_bytes(content)
        with pytest.raises(cs.InputError, match="not a conceptscale model"):
            cs.load(path)
    assert not (tmp_path / "ran").exists()
    for missing in (tmp_path, tmp_path / "absent"):
        with pytest.raises(cs.InputError, match="There is no file"):
            cs.load(missing)


def test_a_newer_file_asks_for_an_upgrade(path):
    safetensors.torch.save_file({}, path, {"format": "conceptscale", "version": str(FORMAT_VERSION + 1)})
    with pytest.raises(cs.InputError, match=f"version '{FORMAT_VERSION + 1}'.*Upgrade"):
        cs.load(path)


INCONSISTENCIES = {
    "another class": lambda saved, _: saved.update(estimator="subprocess.Popen"),
    "no schema": lambda saved, _: saved.pop("schema"),
    "a short schema": lambda saved, _: saved["schema"]["scale"].pop(),
    "an unknown parameter": lambda saved, _: saved["parameters"].update(shell="ls"),
    "a huge horizon": lambda saved, _: saved.update(horizon=10**12),
    "no calibration": lambda saved, _: saved.update(calibration=dict.fromkeys(saved["calibration"], ())),
    "a missing weight": lambda _, weights: weights.popitem(),
    "a weight of NaN": lambda _, weights: max(weights.values(), key=torch.numel).fill_(torch.nan),
}


@pytest.mark.parametrize("inconsistency", INCONSISTENCIES)
@pytest.mark.parametrize("name", SMALL_PARAMETERS)
def test_a_file_that_is_inconsistent_is_rejected(name, inconsistency, path):
    with pytest.raises(cs.InputError, match="can rebuild"):
        cs.load(rewrite_model(MODEL_DIRECTORY / f"{name}.safetensors", path, INCONSISTENCIES[inconsistency]))


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_no_size_in_a_file_can_exhaust_the_memory(tmp_path):
    for name in SMALL_PARAMETERS:
        source = MODEL_DIRECTORY / f"{name}.safetensors"
        saved = json.loads(read_model(source)[0])
        sizes = [
            (section, key)
            for section in ("parameters", "state")
            for key, size in saved[section].items()
            if type(size) is int
        ]
        for section, key in sizes:
            path = tmp_path / f"{name}-{section}-{key}"
            rewrite_model(source, path, lambda saved, _, section=section, key=key: saved[section].update({key: 2**24}))
    code = """
import contextlib, pathlib, resource, sys
import conceptscale as cs
for fixture in pathlib.Path(sys.argv[2]).glob("*.safetensors"):
    cs.load(fixture)
pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**31,) * 2)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        cs.load(path)
    except cs.InputError as error:
        assert "allocate" not in str(error), error
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 300_000, path
"""
    process = subprocess.run(
        [sys.executable, "-c", code, tmp_path, MODEL_DIRECTORY], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr


def test_a_full_disk_leaves_the_existing_file_unchanged(path, monkeypatch):
    def write_partially(temporary_path, content):
        with temporary_path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"the earlier model")
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with pytest.raises(OSError, match="No space"):
        cs.load(FIXTURE_PATH).save(path)
    assert path.read_bytes() == b"the earlier model" and list(path.parent.iterdir()) == [path]


def test_a_model_can_be_saved_over_the_file_it_came_from(path):
    path.write_bytes(FIXTURE_PATH.read_bytes())
    model = cs.load(path)
    model.save(path)
    assert_frame_equal(cs.load(path).predict(*INPUTS), model.predict(*INPUTS))


class ProposerWithKey:
    api_key = "sk-never-in-a-file"

    def propose(self, task):
        return cs.load(FIXTURE_PATH).concept_set_


@pytest.mark.parametrize("name", [name for name in SMALL_PARAMETERS if name.startswith("Concept")])
def test_a_proposers_key_never_reaches_the_file(name, path):
    model = make_small_estimator(name, concepts=ProposerWithKey()).fit(make_table(300))
    model.save(path)
    assert b"sk-never" not in path.read_bytes() and b"ProposerWithKey" not in path.read_bytes()
    assert cs.load(path).concepts.names == model.concept_set_.names


def test_a_parameter_that_is_not_serializable_is_rejected(path):
    with pytest.raises(cs.InputError, match="ProposerWithKey cannot be saved"):
        cs.load(FIXTURE_PATH).set_params(past=ProposerWithKey()).save(path)
    assert not path.exists()


@pytest.mark.parametrize("name", ["format_1", "format_2", "format_3", "format_4"])
def test_a_saved_conceptts_keeps_the_embedding_scale_that_it_was_trained_with(name):
    assert cs.load(MODEL_DIRECTORY / name / "ConceptTS.safetensors").embedding_scale == 1
