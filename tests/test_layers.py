"""Imports run one way, and the base install is enough for all but the extras' own modules."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
LAYERS = [
    "errors",
    "estimator",
    "files",
    "theme",
    "threads",
    "metrics",
    "io",
    "data",
    "normalization",
    "training",
    "concepts",
    "proposers",
]
LAYERS += ["models", "explain", "forecasters", "report", "pipeline", "baselines", "experiments", "cli"]
BASELINE_LIBRARIES = {"lightgbm", "neuralforecast", "pypots", "xgboost"}
DISTRIBUTED_LIBRARIES = {"cloudpickle", "dask", "distributed"}
DISTRIBUTED_MODULES = ("conceptscale.forecasters.distributed.", "conceptscale.pipeline.")


def list_imports(source, package):
    "The dotted name of everything that `source` imports, inside functions too."
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def get_layer_index(name):
    "A name that is taken from the top of the package may be any estimator, so it counts as the last layer."
    part = [*name.split("."), ""][1]
    return LAYERS.index(part) if part in LAYERS else LAYERS.index("report")


@pytest.fixture(scope="module")
def imports():
    paths = [path.relative_to(ROOT) for path in (ROOT / "conceptscale").rglob("[!_]*.py")]
    return [
        (".".join(path.with_suffix("").parts), name)
        for path in paths
        for name in list_imports((ROOT / path).read_text(encoding="utf-8"), ".".join(path.parent.parts))
    ]


def test_every_import_form_is_detected():
    source = "import conceptscale.cli\nfrom .. import report\ndef f():\n    from ..forecasters.base import Forecaster"
    assert [LAYERS[get_layer_index(name)] for name in list_imports(source, "conceptscale.data")] == [
        "cli",
        "report",
        "forecasters",
    ]


def test_imports_run_one_way(imports):
    assert {module.split(".")[1] for module, _ in imports} == set(LAYERS)
    internal = [(module, name) for module, name in imports if name.split(".")[0] == "conceptscale"]
    assert [(module, name) for module, name in internal if get_layer_index(name) > get_layer_index(module)] == []


def test_only_reproductions_import_the_baselines(imports):
    users = {module for module, name in imports if name.split(".")[0] in BASELINE_LIBRARIES}
    assert [
        module for module in users if not module.startswith(("conceptscale.baselines.", "conceptscale.experiments."))
    ] == []


def parse_requirement_names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def test_every_library_is_declared(imports):
    declared = parse_requirement_names(PROJECT["dependencies"])
    providers = packages_distributions()
    provided = {module for module, found in providers.items() if declared & set(map(canonicalize_name, found))}
    allowed = {*provided, *sys.stdlib_module_names, "conceptscale", "IPython", "ipywidgets"}
    undeclared = {
        (module, name)
        for module, name in imports
        if name.split(".")[0] not in allowed
        and not (name.split(".")[0] in DISTRIBUTED_LIBRARIES and module.startswith(DISTRIBUTED_MODULES))
    }
    assert {
        pair for pair in undeclared if not pair[0].startswith(("conceptscale.baselines.", "conceptscale.experiments."))
    } == set()


def test_the_lock_pins_every_requirement():
    lines = (ROOT / "requirements.lock").read_text(encoding="utf-8").splitlines()
    pinned = parse_requirement_names(line for line in lines if "==" in line and not line.startswith("#"))
    extras = (text for extra in PROJECT["optional-dependencies"].values() for text in extra)
    assert parse_requirement_names([*PROJECT["dependencies"], *extras]) - pinned == {"conceptscale"}
    assert not [line for line in lines if "/" in line], "the lock must name no host and no path"
