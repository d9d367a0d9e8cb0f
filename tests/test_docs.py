"""The results pages, the README, and the tools that make them."""

import json
from pathlib import Path

import pytest

import conceptscale as cs
from benchmarks import targets
from conceptscale.experiments.runner import Job, Store, job_function
from tools.api_reference import format_signature, render_docstring
from tools.check_site import find_faults
from tools.finish_site import finish_site
from tools.readme import IMAGE_PATH, render_readme

ROOT = Path(__file__).parents[1]


@pytest.fixture
def store_results(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "RESULTS_DIRECTORY", tmp_path)

    def store_rows(name, rows):
        job = Job(job_function(name, version=1)(lambda: {"rows": rows}), None, {})
        provenance = {"job_seconds": 1, "cpu": "A CPU", "gpu": None, "threads": 2, "workers": 1, "versions": "v"}
        Store(tmp_path).save(job, None, job.identity | {"result": job.function()} | provenance)

    return store_rows


def test_with_no_rows_nothing_is_claimed(store_results, monkeypatch):
    load_errors = targets._load_paper_errors
    monkeypatch.setattr(targets, "_load_paper_errors", lambda *keys: load_errors(*keys).assign(ours=float("nan")))
    assert targets.count_verdicts()[["met", "missed"]].to_numpy().sum() == 0
    pages = [
        targets.render_headline(),
        targets.render_beijing_details(),
        targets.render_seed_agreement(),
        targets.render_reader_timings(),
    ]
    pages += [
        targets.render_timings("panel"),
        targets.render_provenance("speed"),
        *map(targets.render_section, targets.SECTIONS.values()),
    ]
    assert all("not run" in page.lower() and "nan" not in page for page in pages)


def test_a_missed_target_is_reported_and_a_mean_needs_every_station(store_results):
    maes = [("Aotizhongxin", 10.0), ("Aotizhongxin", 11.0), ("Dingling", 10.8)]
    store_results("concept_forecaster", [{"station": name, "future_aware": True, "mae": mae} for name, mae in maes])
    assert [target.verdict for target in targets.evaluate_concept_forecaster()] == ["not run", "not run"]
    maes.append(("Tiantan", 11.1))
    store_results("concept_forecaster", [{"station": name, "future_aware": True, "mae": mae} for name, mae in maes])
    mean, _ = targets.evaluate_concept_forecaster()
    assert (round(mean.value, 6), mean.verdict) == (10.8, "missed")
    assert "A CPU" in targets.render_provenance("concept_forecaster")


def test_real_work_is_evaluated_by_ratios(store_results):
    delayed = {"case": "delayed", "dataset": "SYN5", "mae": 4.0, "peer_mae": 2.0, "true_share": 0.8}
    panels = [{"case": "many_series", "series": n, "fit_seconds": s, "peak_mb": n} for n, s in ((50, 2.0), (500, 10.0))]
    store_results("real_work", [delayed, {"case": "stations", "mae": 9.0, "peer_mae": 10.0}, *panels])
    measured = [target for target in targets.evaluate_real_work() if target.verdict != "not run"]
    assert [(target.value, target.verdict) for target in measured] == [
        (2, "missed"),
        (0.9, "met"),
        (500, "met"),
        (0.5, "met"),
    ]
    assert "80% of the top concepts" in targets.render_section(targets.evaluate_real_work)


def test_speed_is_a_ratio_to_the_baseline_on_the_same_table(store_results):
    seconds = {"1000": (1.0, 4.0), "10000": (13.0, 5.0)}
    rows = [
        {"part": "panel", "size": size, "operation": name, "baseline": baseline, "cpu_seconds": value, "peak_mb": 100.0}
        for size, (own, other) in seconds.items()
        for name, baseline, value in [("fit and predict", "LightGBM fit", own), ("LightGBM fit", None, other)]
    ]
    store_results("speed", rows)
    measured = [(target.value, target.verdict) for target in targets.evaluate_speed() if target.verdict != "not run"]
    assert measured == [(2.6, "missed"), (0.1, "met"), (13, "missed"), (1, "met")]
    table = " ".join(targets.render_timings("panel").split())
    assert "| 1000 | fit and predict | 1.00 | | 100 | 0.250 | LightGBM fit |" in table


def test_the_readme_is_that_of_the_notebook_and_of_the_stored_results():
    text, image = render_readme()
    assert (ROOT / "README.md").read_text(encoding="utf-8") == text, "run make readme"
    assert (ROOT / IMAGE_PATH).read_bytes() == image, "run make readme"
    assert targets.render_headline() in text, "run make readme"


def test_the_results_pages_show_the_stored_results():
    pages = [json.loads((ROOT / f"nbs/reference/{name}.ipynb").read_bytes()) for name in ("results", "speed")]
    outputs = [output for page in pages for cell in page["cells"] for output in cell.get("outputs", [])]
    displayed = "".join("".join(output["data"]["text/markdown"]) for output in outputs)
    assert [
        name for name, section in targets.SECTIONS.items() if targets.render_section(section) not in displayed
    ] == [], "make readme"


def test_the_site_check_finds_each_kind_of_fault(tmp_path):
    (tmp_path / "b.html").write_text('<h2 id="here">Here</h2><math></math>')
    links = ["b.html#here", "https://example.org/x", "#", "b.html#gone", "c.html"]
    (tmp_path / "a.html").write_text("".join(f'<a href="{link}"></a>' for link in links) + '<span class="math inline">')
    assert list(find_faults(tmp_path)) == [
        "a.html: 1 equation(s) that Pandoc could not turn into MathML",
        "a.html: no heading at b.html#gone",
        "a.html: no page or file at c.html",
    ]


def test_the_site_check_finds_third_party_resources_and_allows_links(tmp_path):
    (tmp_path / "a.css").write_text('@import"https://example.org/font.css";a{background:url(local.png)}')
    (tmp_path / "a.html").write_text(
        '<a href="https://example.org"></a><script src="//example.org/a.js"></script>'
        '<link rel="stylesheet" href="https://example.org/a.css">'
    )
    assert list(find_faults(tmp_path)) == [
        "a.css: loads https://example.org/font.css from a third party",
        "a.html: loads //example.org/a.js from a third party",
        "a.html: loads https://example.org/a.css from a third party",
    ]


def test_finishing_the_site_removes_widget_scripts_and_import_lines(tmp_path):
    page = '<script src="https://example.org/jquery.min.js" crossorigin="anonymous"></script><p>Text</p>'
    text = "import numpy as np\nfrom a.b import (\n    predict,\n)\nfrom c import d\nimport them first, and predict."
    (tmp_path / "a.html").write_text(page)
    (tmp_path / "search.json").write_text(json.dumps([{"text": text}]))
    finish_site(tmp_path)
    assert (tmp_path / "a.html").read_text() == "<p>Text</p>"
    assert json.loads((tmp_path / "search.json").read_text()) == [{"text": "import them first, and predict."}]


def test_the_api_reference_renders_signatures_and_docstring_sections():
    def scale(self, value: float, factor: int | None = None) -> float:
        """Scale a value.

        Args:
            value: The value,
                in any unit.
            factor: The factor.

        Returns:
            The product.
        """

    assert format_signature(scale) == "scale(value: float, factor: int | None = None) -> float"
    assert format_signature(scale, annotated=False) == "scale(value, factor=None)"
    assert render_docstring(scale).splitlines() == [
        *("Scale a value.", "", "**Parameters**", ""),
        *("- `value`: The value, in any unit.", "- `factor`: The factor.", "", "**Returns.** The product."),
    ]


def test_each_exported_class_has_an_api_page():
    classes = {name for name in cs.__all__ if name[0].isupper()} - {"InputError"}
    assert classes <= {path.stem for path in (ROOT / "nbs/reference/classes").glob("*.ipynb")}
