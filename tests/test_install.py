"""From a wheel and from a git URL, in a new environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
UV = os.environ.get("UV", "uv")
SOURCES = ["pyproject.toml", "README.md", "LICENSE", ".gitignore"]


def run(*command, cwd, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0 or not check, process.stdout + process.stderr
    return process


def find_dependencies(requirements, extras=(), found=None):
    "The installed distributions that these requirements reach."
    found = {} if found is None else found
    for requirement in map(Requirement, requirements):
        is_required = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras))
        if is_required and (key := (requirement.name, *requirement.extras)) not in found:
            found[key] = distribution(requirement.name)
            find_dependencies(found[key].requires or [], requirement.extras, found)
    return list(found.values())


def create_environment(directory):
    "Gigabytes of dependencies are linked in, not downloaded again; only those of the base install."
    venv.create(directory, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    base = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    for installed in find_dependencies(base):
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(installed.locate_file(top))
    return directory / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    "The package as it is now, committed to a repository of its own."
    directory = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "conceptscale", directory / "conceptscale", ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCES:
        shutil.copy(ROOT / name, directory)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "The package"]):
        run(*git, *step, cwd=directory)
    return directory


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        run(UV, "build", "--python", sys.executable, "--out-dir", directory, cwd=repository)
        (source,) = directory.glob("*.whl")
    scripts = create_environment(directory / "environment")
    run(UV, "pip", "install", "--python", scripts / "python", "--no-deps", source, cwd=directory)
    return scripts


def test_every_file_of_the_package_is_installed(installed, repository, tmp_path):
    package_directory = Path(
        run(installed / "python", "-c", "import conceptscale as c; print(*c.__path__, end='')", cwd=tmp_path).stdout
    )
    assert package_directory.is_relative_to(installed.parent)
    files = run("git", "ls-files", cwd=repository / "conceptscale").stdout.splitlines()
    assert len(files) > 50 and [name for name in files if not (package_directory / name).is_file()] == []


def test_the_readme_example_runs(installed, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)[1]
    check = "assert (why.base + why.components.sum(axis=1) - forecast['sales']).abs().max() < 1e-3"
    run(installed / "python", "-c", example + check, cwd=tmp_path)


def test_the_report_command_runs(installed, tmp_path):
    write = "from conceptscale.data.simulated import simulate_air; simulate_air(600).to_csv('air.csv')"
    run(installed / "python", "-c", write, cwd=tmp_path)
    run(installed / "conceptscale", "report", "air.csv", "--target", "pm25", "--horizon", "12", cwd=tmp_path)
    assert "pm25" in (tmp_path / "air-report.html").read_text(encoding="utf-8")
    assert len((tmp_path / "air-report-forecast.csv").read_text().splitlines()) == 1 + 12


def test_the_extras_are_left_out_and_named(installed, tmp_path):
    script = """
from importlib.util import find_spec
print([name for name in ("jupyterlab", "nbdev", "papermill", "lightgbm", "neuralforecast") if find_spec(name)])
from conceptscale.baselines.trees import fit_reference_lightgbm
fit_reference_lightgbm(None, "", [], train_row_count=0, validation_row_count=0, lookback=1, horizon=1)
"""
    process = run(installed / "python", "-c", script, cwd=tmp_path, check=False)
    assert process.stdout.strip() == "[]" and "[baselines]" in process.stderr.splitlines()[-1]
