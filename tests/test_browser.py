"""The report and the sliders, in a real browser."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from secrets import token_hex

import nbformat
import pandas as pd
import pytest

import conceptscale as cs
from conceptscale.data.simulated import KNOWN, TARGET, simulate_air
from conceptscale.report.reporting import make_report

pytestmark = pytest.mark.browser

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP_NAME = "</script><img src=x onerror=alert(1)> '$wind$'"
MARKUP_TOWN = '<b onmouseover="alert(2)">温度</b>'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def report():
    "Three towns, with markup in a column's name and in a series' name, and values in the millions."
    air = simulate_air(700).rename(columns={"wind": MARKUP_NAME})
    air.loc[air.index[-48:], TARGET] = None
    scales = {"Aberdeen": 1e5, "Bath": 3e4, MARKUP_TOWN: 1}
    table = pd.concat(air.assign(town=town, **{TARGET: scale * air[TARGET]}) for town, scale in scales.items())
    known = [MARKUP_NAME if name == "wind" else name for name in KNOWN]
    return make_report(cs.ConceptForecaster(TARGET, known, series="town", lookback=48), table)


@pytest.fixture(params=[1280, 390])
def page(request, browser, report, tmp_path):
    "The open report. The test fails if the page makes a request, logs a message, throws or opens a dialog."
    url = report.save(tmp_path)[0].as_uri()
    page = browser.new_page(viewport={"width": request.param, "height": 800})
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error.message))
    page.on("dialog", lambda dialog: events.append(dialog.message))
    page.goto(url)
    yield page
    page.close()
    assert [event for event in events if not event.startswith("data:")] == [url]


def read_tooltip(page, section):
    "Point near the right edge of the first chart of `section`, and return its tooltip's title and lines."
    canvas = page.locator(f"#{section} canvas").first
    canvas.hover(position={"x": 0.9 * canvas.bounding_box()["width"], "y": 100})
    script = """async canvas => {
        await new Promise(requestAnimationFrame);
        const {title, body} = Chart.getChart(canvas).tooltip;
        return [...title, ...body.flatMap(item => item.lines)];
    }"""
    return canvas.evaluate(script)


def test_the_report_fits_the_screen(page):
    for summary in page.locator("details:not([open]) summary").element_handles():
        summary.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    assert MARKUP_NAME in page.locator("#data").inner_text()
    charts = page.evaluate("Object.values(Chart.instances).map(chart => chart.scales.y.ticks.map(tick => tick.label))")
    assert len(charts) == page.locator("canvas").count() >= 6
    assert charts[0][-1].endswith("M") and not any("e" in label.lower() for labels in charts for label in labels)
    for link in page.locator("nav a").all():
        assert page.locator(link.get_attribute("href")).count() == 1


def test_a_series_is_found_by_name_and_its_values_show_on_hover(page, report):
    from playwright.sync_api import expect

    expect(page.locator(".view-name")).to_have_text("Total of all 3 series")
    page.get_by_role("searchbox").fill("温度")
    expect(page.locator("#matches button:visible")).to_have_text([MARKUP_TOWN])
    page.keyboard.press("Enter")
    expect(page.locator(".view-name")).to_have_text(MARKUP_TOWN)
    expect(page.locator(".lead")).to_have_text(report.explanations[TARGET].to_text(MARKUP_TOWN))
    assert page.locator("main img, main b[onmouseover]").count() == 0

    title, forecast, *intervals = read_tooltip(page, "forecast")
    expected = report.forecast[report.forecast.town == MARKUP_TOWN][TARGET][pd.Timestamp(title)]
    assert float(forecast.removeprefix("forecast: ")) == pytest.approx(expected, abs=0.1)
    assert [line.partition(":")[0] for line in intervals] == ["80% interval", "95% interval"]
    assert any(line.startswith("</script><img src=x") for line in read_tooltip(page, "why"))

    page.locator("#series").get_by_role("button", name="Bath").click()
    expect(page.locator(".view-name")).to_have_text("Bath")
    assert page.evaluate("Object.keys(Chart.instances).length") == page.locator("canvas").count()


def test_the_charts_are_drawn_in_a_notebooks_frame(browser, report):
    page = browser.new_page()
    page.set_content(report._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator("#matches").get_by_role("button", name="Bath").click()
    frame.locator(".view-name", has_text="Bath").wait_for()
    assert frame.locator("canvas").first.evaluate("canvas => Chart.getChart(canvas).data.datasets.length") == 6


CELL = """
import conceptscale as cs
from conceptscale.data.simulated import KNOWN, TARGET, simulate_air

air = simulate_air(1200)
concepts = cs.ConceptSet().add("calm", "wind < 1.5", description="the <b>wind</b> is calm").add("rain", "rain > 0.2")
model = cs.ConceptForecaster(TARGET, KNOWN, lookback=24, horizon=24, concepts=concepts, progress=False).fit(air[:-24])
model.sliders(air[:-24], air[-24:], ["calm", "rain"])
"""


@pytest.fixture
def notebook_url(tmp_path):
    "The URL of a notebook in a new JupyterLab server."
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "sliders.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    token = token_hex()
    directories = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--ServerApp.port_retries=0"),
        *("--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
        "--LabApp.extension_manager=readonly",
    ]
    environment = os.environ | {name: str(tmp_path / name) for name in directories} | {"JUPYTER_TOKEN": token}
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment)
    try:
        for _ in range(600):
            assert server.poll() is None, "JupyterLab did not start"
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/lab/tree/sliders.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(30)


def test_dragging_a_slider_in_jupyterlab_redraws_the_forecast(browser, notebook_url):
    from playwright.sync_api import expect

    page = browser.new_page(viewport={"width": 1280, "height": 1000})
    page.set_default_timeout(120_000)
    page.goto(notebook_url)
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-CodeCell .cm-content").click()
    page.keyboard.press("Control+Enter")
    readout = page.get_by_text("Mean change in pm25")
    image = page.locator("img.widget-image")
    expect(readout).to_contain_text("+0. This is the model's response, not a causal effect.", timeout=120_000)
    expect(page.locator(".widget-html", has_text="the <b>wind</b> is calm")).to_be_visible()
    before = image.screenshot()
    track = page.locator(".noUi-base").first

    page.locator(".noUi-handle").first.hover()
    page.mouse.down()
    box = track.bounding_box()
    page.mouse.move(box["x"] + box["width"] + 20, box["y"], steps=5)
    # The button is still down: the figure updates during the drag.
    expect(readout).not_to_contain_text("+0. ", timeout=20_000)
    page.mouse.up()
    moved, untouched = page.get_by_role("checkbox", name="set").all()
    expect(moved).to_be_checked()
    expect(untouched).not_to_be_checked()
    assert float(readout.locator("b").inner_text()) > 0
    assert image.screenshot() != before

    moved.uncheck()
    expect(readout).to_contain_text("+0. ", timeout=20_000)
