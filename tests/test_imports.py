"""A table that needs no network is forecast, explained, saved and reported without the slow imports."""

import subprocess
import sys

import numpy as np
import pandas as pd

OPTIONAL_MODULES = {"captum", "dask", "lightgbm", "openai", "shap"}
SLOW_MODULES = OPTIONAL_MODULES | {"matplotlib", "seaborn", "torch"}
SLOW_MODULES |= {"scipy.optimize", "scipy.signal", "scipy.stats", "sklearn"}


def list_imported_modules(code, directory):
    "Run `code` in a new process in `directory`, and return the names in its `sys.modules`."
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], cwd=directory, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return set(process.stdout.splitlines()[-1].split())


def test_importing_the_package_imports_no_library(tmp_path):
    assert not list_imported_modules("import conceptscale", tmp_path) & {"numpy", "pandas", *SLOW_MODULES}


def test_a_short_table_needs_no_slow_import(tmp_path):
    generator = np.random.default_rng(0)
    table = pd.MultiIndex.from_product(
        [["north", "south"], pd.date_range("2024-01-01", periods=150)], names=["store", "date"]
    ).to_frame(index=False)
    table["price"] = generator.uniform(4, 6, len(table))
    sales = 100 - 8 * table.price + 5 * table.date.dt.day_of_week + generator.normal(size=len(table))
    table.assign(sales=sales.where(table.date < table.date.iloc[-7])).to_csv(tmp_path / "sales.csv", index=False)
    code = """
import conceptscale as cs
from conceptscale.cli import main

table = cs.read_table("sales.csv")
history = table[table.sales.notna()]
future = table[table.sales.isna()]
cs.ConceptForecaster("sales", ["price"], series="store", horizon=7, country="US").fit(history).save("model")
model = cs.load("model", device="cpu")
model.predict(history, future, levels=[80])
model.predict_total(history, future)
model.explain(history, future).to_text()
model.compute_response_curve("price")
assert not main("report sales.csv --target sales --known price --series store --out report.html".split())
"""
    assert not list_imported_modules(code, tmp_path) & SLOW_MODULES
    assert (tmp_path / "report.html").is_file()


def test_the_networks_and_proposers_import_no_optional_library(tmp_path):
    code = """
import conceptscale as cs
import conceptscale.explain.metrics

[getattr(cs, name) for name in cs.__all__]
"""
    modules = list_imported_modules(code, tmp_path)
    assert "torch" in modules
    assert not modules & OPTIONAL_MODULES
