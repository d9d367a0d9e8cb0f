"""The report and the command that makes it."""

import csv
import gzip
import json
import re
import subprocess
import sys
import warnings
from base64 import b64decode
from html import unescape

import numpy as np
import pandas as pd
import pytest
from fixtures.make_models import MODEL_DIRECTORY, make_table
from sklearn.base import clone

import conceptscale as cs
from conceptscale import cli
from conceptscale.concepts.rules import Stat
from conceptscale.data.simulated import KNOWN, TARGET, simulate_air
from conceptscale.forecasters.base import Forecaster
from conceptscale.report import files as report_files
from conceptscale.report import html as report_html
from conceptscale.report import views as report_views
from conceptscale.report.backtest import MODEL_LABEL, choose_backtest_start
from conceptscale.report.inputs import prepare_forecast_inputs
from conceptscale.report.reporting import make_report

AIR = simulate_air(600)
CONCEPTS = cs.ConceptSet([cs.Concept("calm", Stat("wind") < 2), cs.Concept("gale", Stat("wind") > 100)])
SMALL_PARAMETERS = {
    "ConceptForecaster": {"steps": 30, "concepts": CONCEPTS},
    "ConceptTS": {"steps": 2, "concepts": CONCEPTS},
    "SaliencyForecaster": {"steps": 10, "terms": 0, "width": 8},
    "CrossScaleNet": {"epochs": 1, "steps_per_epoch": 3},
}


def make_model(name="SaliencyForecaster", target=TARGET, **arguments):
    return getattr(cs, name)(target, **{"lookback": 24, "horizon": 6} | SMALL_PARAMETERS[name] | arguments)


def blank_last_rows(table=AIR, rows=12, blank=(TARGET,)):
    "`table`, with nothing in `blank` over its last `rows`."
    return table.assign(**{name: table[name].mask(table.index.isin(table.index[-rows:])) for name in blank})


def extract_text(html):
    return " ".join(unescape(re.sub(r"<style>.*</style>|<script.*</script>|<[^>]*>", "", html, flags=re.S)).split())


def extract_views(html):
    "The markup of each view of a page with several."
    return json.loads(gzip.decompress(b64decode(re.search('id="views">([^<]*)', html)[1])))


def extract_charts(html):
    "For each chart, its lines' values by label."
    charts = map(json.loads, re.findall("data-chart='([^']*)'", html))
    return [
        {line["label"]: np.array(line["values"], float) / 10.0 ** chart["decimals"] for line in chart["lines"]}
        for chart in charts
    ]


def make_shops(sizes, row_count=420):
    "Daily sales with a Saturday peak and 5% noise, for each (region, shop) of `sizes`."
    days = pd.date_range("2023-01-02", periods=row_count, name="day")
    generator = np.random.default_rng(0)
    pattern = 1 + 0.4 * (days.day_of_week == 5)
    return pd.concat(
        pd.DataFrame({"region": region, "shop": shop, "sales": size * generator.normal(pattern, 0.05)}, days)
        for (region, shop), size in sizes.items()
    )


def test_only_the_named_columns_are_known():
    table = blank_last_rows(blank=[TARGET, "pressure"])
    inputs = prepare_forecast_inputs(Forecaster(TARGET, ["factory", "wind"]), table)
    assert inputs.known == ["factory", "wind"] and inputs.horizon == 12
    assert inputs.history.index.equals(AIR.index[:-12]) and inputs.withheld is None
    assert not make_report(make_model(known=[]), table).model.schema_.known
    assert prepare_forecast_inputs(cs.CrossScaleNet(TARGET, KNOWN), AIR).withheld is None


@pytest.mark.parametrize(
    ("parts", "horizon"),
    [
        pytest.param([blank_last_rows()], None, id="complete rows"),
        pytest.param([blank_last_rows(rows=1)], None, id="one row"),
        pytest.param([blank_last_rows()], 13, id="longer horizon"),
        pytest.param([blank_last_rows(blank_last_rows(), 9, ["wind"])], None, id="partly filled column"),
        pytest.param([blank_last_rows(), blank_last_rows(rows=13)], None, id="different counts"),
        pytest.param([blank_last_rows(), blank_last_rows(AIR[:-30])], None, id="different times"),
    ],
)
def test_values_after_the_last_target_without_known_name_the_candidates(parts, horizon):
    table = pd.concat(part.assign(town=f"town {index}") for index, part in enumerate(parts))
    with pytest.raises(cs.InputError, match=r"'direction', 'factory', 'pressure', 'rain', 'wind'.*known="):
        make_report(make_model(series="town", horizon=horizon), table)


def test_no_column_is_known_if_only_some_series_have_rows_after_the_last_target():
    table = pd.concat([blank_last_rows().assign(town="north"), AIR[:-12].assign(town="south")])
    assert prepare_forecast_inputs(Forecaster(TARGET, series="town"), table).known == []


def test_a_column_of_events_is_known_only_if_it_is_named():
    table = blank_last_rows()[[TARGET]].assign(alarm=pd.Series("fire", AIR.index[::50]))
    assert "alarm" not in prepare_forecast_inputs(Forecaster(TARGET), table).known
    assert prepare_forecast_inputs(Forecaster(TARGET, "alarm"), table).future.index.equals(AIR.index[-12:])
    assert prepare_forecast_inputs(Forecaster(TARGET), blank_last_rows(table, 40, blank=table)).horizon == 40


@pytest.mark.parametrize("series_count", [2, 6])
@pytest.mark.parametrize(("known", "future_count"), [(None, 0), (["wind"], 0), (["wind"], 12), ([], 12)])
def test_one_blank_last_target_changes_neither_the_series_nor_the_horizon(known, future_count, series_count):
    series = blank_last_rows(rows=future_count) if future_count else AIR
    complete = pd.concat(series.assign(town=f"town {index}") for index in range(series_count))
    incomplete = complete.copy()
    incomplete.iloc[-1 - future_count, complete.columns.get_loc(TARGET)] = np.nan
    model = Forecaster(TARGET, known, series="town")
    expected, actual = (prepare_forecast_inputs(model, table) for table in (complete, incomplete))
    assert (actual.horizon, actual.known) == (expected.horizon, known or [])
    assert actual.usable_history.town.equals(expected.usable_history.town)
    assert actual.future.equals(expected.future) if known or future_count else actual.future is None


def test_one_blank_last_target_of_a_single_series_sets_no_horizon():
    tables = (AIR[[TARGET]], blank_last_rows(rows=1)[[TARGET]])
    assert len({prepare_forecast_inputs(Forecaster(TARGET), table).horizon for table in tables}) == 1


def test_a_target_in_another_case_is_explained():
    assert list(make_report(make_model(target=TARGET.upper(), known=KNOWN), blank_last_rows()).explanations) == [
        TARGET.upper()
    ]


def test_the_last_rows_set_the_horizon_only_if_none_is_given():
    assert prepare_forecast_inputs(Forecaster(TARGET), blank_last_rows(rows=40, blank=AIR)).horizon == 40
    assert prepare_forecast_inputs(Forecaster(TARGET, KNOWN, horizon=5), blank_last_rows()).future.index.equals(
        AIR.index[-12:-7]
    )
    with pytest.raises(cs.InputError, match=r"horizon=13 needs the known columns .* has 12"):
        prepare_forecast_inputs(Forecaster(TARGET, KNOWN, horizon=13), blank_last_rows())


def test_sentinels_shuffled_rows_and_missing_rows_do_not_move_the_origin():
    table = blank_last_rows().fillna({TARGET: -9999}).drop(AIR.index[-5]).sample(frac=1, random_state=0)
    assert prepare_forecast_inputs(Forecaster(TARGET, KNOWN), table).future.index.equals(AIR.index[-12:].delete(-5))
    holdout = prepare_forecast_inputs(Forecaster(TARGET, KNOWN, horizon=6), AIR.drop(AIR.index[-8:-5]))
    assert holdout.history.index[-1] == AIR.index[-7] and holdout.future.index.equals(AIR.index[-6:])


def test_series_that_cannot_be_forecast_are_named():
    parts = {
        "a": blank_last_rows(),
        "b": blank_last_rows(AIR[:500]),
        "no plan": AIR,
        "sparse plan": blank_last_rows().drop(AIR.index[-12:-2]),
        "new": blank_last_rows(AIR[-20:]),
        "empty": blank_last_rows(rows=600),
    }
    table = pd.concat(part.assign(town=name) for name, part in parts.items())
    inputs = prepare_forecast_inputs(Forecaster(TARGET, KNOWN, series="town", lookback=24), table)
    assert inputs.future.town.value_counts().to_dict() == {"a": 12, "b": 12, "new": 12}
    assert "history: 'empty'." in inputs.notes[-2] and "ahead: 'no plan', 'sparse plan'." in inputs.notes[-1]


def test_the_backtest_start_leaves_training_rows_or_raises():
    assert choose_backtest_start(AIR.index[:100], training_rows=90, horizon=10) == AIR.index[90]
    assert choose_backtest_start(AIR.index[:100], training_rows=70, horizon=30) == AIR.index[70]
    with pytest.raises(cs.InputError, match="needs 101 rows"):
        choose_backtest_start(AIR.index[:100], training_rows=91, horizon=10)


@pytest.mark.parametrize("name", SMALL_PARAMETERS)
def test_each_estimator_makes_a_report(name, tmp_path):
    table = blank_last_rows(rows=6)
    model = make_model(name, known=KNOWN)
    table.attrs["notes"] = ["A note from the reader."]
    table.loc[table.index[-1], "wind"] = 90.0
    original = table.copy()
    report = make_report(model, table)
    html, forecast = report.save(tmp_path)

    with warnings.catch_warnings(action="ignore"):
        is_structural = name == "ConceptForecaster"
        fitted = clone(model).fit(table[:-6]) if is_structural else report.backtest.model.refit(table[:-6])
        expected = fitted.predict(table[:-6], table[-6:], levels=[80, 95])
    actual = cs.read_table(forecast).drop(columns=f"{TARGET}-simple", errors="ignore")
    pd.testing.assert_frame_equal(actual, expected, check_freq=False, check_index_type=False)
    components = cs.read_table(tmp_path / "report-components.csv")
    np.testing.assert_allclose(components.sum(axis=1), expected[TARGET], atol=1e-3)
    assert 'href="report-forecast.csv"' in html.read_text() and 'href="report-components.csv"' in html.read_text()
    text = extract_text(html.read_text())
    assert "A note from the reader." in text and "rehearsal" not in text
    assert ("'wind' reaches 90" in text) == ("used the true values" in text) == (name != "CrossScaleNet")
    assert ("it holds on 0.0%" in text) == name.startswith("Concept") != ("relied on most" in text)
    assert ("responds to each known column" in text) == is_structural
    assert report.explanations[TARGET].to_text() in text and "By series" not in text
    assert table.equals(original) and not hasattr(model, "schema_")


def test_the_scores_are_those_of_a_model_that_saw_no_test_row():
    report = make_report(make_model(), AIR)
    start = AIR.index[480]
    scores = report.backtest.accuracy[TARGET].scores
    table = make_model().fit(AIR[:480]).backtest(AIR, start)
    table = table[table.origin.isin(report.backtest.table.origin)]
    observed = AIR[TARGET].ffill()
    forecasts = {
        MODEL_LABEL: table.forecast,
        "naive": observed.shift(1)[table.origin].to_numpy(),
        "seasonal naive (1 day)": observed.shift(24)[table.time].to_numpy(),
        "seasonal naive (7 days)": observed.shift(168)[table.time].to_numpy(),
    }
    assert scores.mae.to_dict() == pytest.approx(
        {name: (table.actual - f).abs().mean() for name, f in forecasts.items()}
    )


def test_missing_targets_do_not_count_as_test_rows():
    table = AIR.assign(**{TARGET: AIR[TARGET].mask(AIR.index.isin(AIR.index[400:595]))})
    assert make_report(make_model(), table).backtest.start == AIR.index[324]


def test_a_holdout_forecast_is_labeled_and_does_not_read_what_it_withholds():
    changed = AIR.assign(**{TARGET: AIR[TARGET].where(AIR.index < AIR.index[-6], 77.0)})
    first, second = (make_report(make_model(known=KNOWN), table) for table in (AIR, changed))
    assert "This is a rehearsal, not a forecast of the future." in extract_text(first.html)
    assert first.forecast[TARGET].equals(second.forecast[TARGET]) and (second.forecast["pm25-actual"] == 77).all()


def test_a_networks_holdout_imputes_a_missing_known_value():
    table = AIR.assign(wind=AIR.wind.mask(AIR.index == AIR.index[-3]))
    report = make_report(make_model(known=KNOWN), table)
    assert report.inputs.future.wind.equals(table.wind.ffill()[-6:]) and report.inputs.history.equals(AIR[:-6])


def test_the_simple_forecast_is_given_where_it_is_advised():
    values = np.resize(np.random.default_rng(0).normal(size=168), 606)
    report = make_report(make_model(), pd.DataFrame({TARGET: values[:600]}, AIR.index))
    text = extract_text(report.html)
    assert text.index("Prefer the simple forecast") < text.index("The forecast of pm25")
    np.testing.assert_allclose(report.forecast[f"{TARGET}-simple"], values[600:], atol=1e-6)
    np.testing.assert_allclose(extract_charts(report.html)[0]["simple forecast"], values[600:], atol=0.01)


@pytest.fixture(scope="module")
def shop_report():
    "A report on three shops that end together, and on one that closed earlier."
    table = make_shops({("north", "1"): 100, ("south", "1"): 2e6, ("south", "2"): 300, ("west", "closed"): 50})
    table = table[(table.shop != "closed") | (table.index < "2023-09-01")]
    return make_report(cs.ConceptForecaster("sales", series=["region", "shop"], horizon=14), table), table


def test_a_panel_opens_on_the_total_of_the_series_that_end_together(shop_report):
    report, table = shop_report
    text = extract_text(report.html)
    assert text.startswith("Forecast of sales for 4 series") and "Prefer the simple" not in text
    assert "sales-simple" not in report.forecast and not re.search(r"\de[+-]?\d", text)
    total = report.views[0]
    assert total.name == "Total of the 3 series that end together" and total.text in text
    expected = report.forecast[report.forecast.shop != "closed"].groupby(level=0).sales.sum()
    np.testing.assert_allclose(total.forecast.forecast, expected, rtol=1e-6)
    year_earlier = table.sales[table.index.isin(expected.index - pd.Timedelta(weeks=52)) & (table.shop != "closed")]
    assert total.totals[-1].year_earlier == pytest.approx(year_earlier.sum(), rel=1e-6)
    assert [row.label for row in total.totals] == ["Week of 26 Feb 2024", "Week of 4 Mar 2024", None]
    assert all(row.interval[0] < row.total < row.interval[1] for row in total.totals[:-1])


def test_each_series_has_its_own_forecast_reasons_and_error(shop_report):
    report, _ = shop_report
    _, largest, middle, smallest, closed = extract_views(report.html)
    for markup, name in [(largest, ("south", "1")), (middle, ("south", "2")), (smallest, ("north", "1"))]:
        rows, tested = (
            table[(table.region == name[0]) & (table.shop == name[1])]
            for table in (report.forecast, report.backtest.table)
        )
        error = (tested.actual - tested.forecast).abs().mean()
        text = extract_text(markup)
        assert text.startswith(f"{name[0]}, shop {name[1]}") and report.explanations["sales"].to_text(name) in text
        assert f"typically off by {report_html.format_value(error)}." in text
        np.testing.assert_allclose(extract_charts(markup)[0]["forecast"], rows.sales, atol=error / 10)
    assert "its error is not known" in extract_text(closed)
    assert report.components[["region", "shop"]].equals(report.forecast[["region", "shop"]])
    np.testing.assert_allclose(report.components.iloc[:, 2:].sum(axis=1), report.forecast.sales, rtol=1e-5)


def test_the_backtest_refits_a_model_without_a_network(shop_report):
    report, table = shop_report
    rows = report.backtest.table
    origins = np.array_split(rows.origin.drop_duplicates().sort_values().to_numpy(), report.backtest.fold_count)
    earlier = table[(table.index < origins[-1][0])]
    expected = clone(report.model).fit(earlier).predict(earlier).query("shop != 'closed'")
    assert report.backtest.fold_count == 3
    np.testing.assert_allclose(rows.forecast[rows.origin == origins[-1][0]], expected.sales, rtol=1e-3)


def test_a_page_over_its_size_limit_averages_steps_and_says_so(shop_report, monkeypatch):
    report, _ = shop_report
    monkeypatch.setattr(report_html, "MAX_VIEW_BYTES", 1000)
    total, largest, *_ = extract_views(report_html.render_page(report, report.views))
    assert len(extract_charts(total)[0]["forecast"]) == 14 and "is the average of" not in total
    expected = report.forecast.query("region == 'south' and shop == '1'").sales.mean()
    assert extract_charts(largest)[0]["forecast"] == pytest.approx([expected], rel=1e-3)
    assert "is the average of 14 days" in largest


def test_a_row_that_the_future_skips_is_not_forecast():
    table = make_shops({("north", "1"): 100}, 200)[["sales"]]
    table = blank_last_rows(table, 14, ["sales"]).drop(table.index[-5])
    report = make_report(cs.ConceptForecaster("sales"), table)
    assert report.forecast.index.equals(table.index[-13:]) and report.components.index.equals(table.index[-13:])
    assert len(extract_charts(report.html)[0]["forecast"]) == 13


def test_the_title_names_the_series_or_the_file(tmp_path):
    table = make_shops({("north", "Main Street"): 100}, 100)
    table[["sales"]].to_csv(tmp_path / "till.csv")
    by_series = make_report(cs.ConceptForecaster("sales", series="shop"), table, levels=[])
    assert "<h1>Main Street: forecast of sales</h1>" in by_series.html and "By series" not in by_series.html
    by_file = make_report(cs.ConceptForecaster("sales"), cs.read_table(tmp_path / "till.csv"))
    assert "<h1>till.csv: forecast of sales</h1>" in by_file.html


def test_a_migrated_model_supplies_its_parameters():
    model = cs.load(MODEL_DIRECTORY / "ConceptForecaster.safetensors")
    report = make_report(model, make_table(400))
    assert model.structure_ is None and len(report.forecast) == model.horizon_
    assert report.explanations["load"].to_text() in extract_text(report.html)


def test_a_known_column_that_leaks_the_target_is_a_caution():
    report = make_report(make_model(known="twin"), AIR.assign(twin=2 * AIR[TARGET]))
    assert "all but determined" in report.cautions[0] and extract_text(report.html).count("all but determined") == 1


def test_the_page_is_bounded_and_the_csv_is_whole_for_many_series_and_targets(tmp_path, monkeypatch):
    monkeypatch.setattr(report_views, "MAX_VIEWS", 20)
    random = np.random.default_rng(0)
    names = [f"=shop {number}" for number in range(30)]
    days = pd.date_range("2024-01-01", periods=50).repeat(30)
    table = pd.DataFrame({"shop": names * 50, "<sales>": random.gamma(9, size=len(days)), "+visits": 1.0}, days)
    report = make_report(
        make_model(target=["<sales>", "+visits"], series="shop", lookback=7, horizon=1), table, levels=[80]
    )
    html, forecast = (path.read_text(encoding="utf-8") for path in report.save(tmp_path))
    views = extract_views(html)
    assert len(views) == 22 and not any("<sales>" in markup for markup in [html, *views])
    assert "This page has 10 of the 30 series" in extract_text(html)
    rows = list(csv.reader(forecast.splitlines()))
    assert len(rows) == 31 and rows[1][1] == "'=shop 0" and "'+visits-hi-80" in rows[0]
    components = pd.read_csv(tmp_path / "report-components.csv")
    assert components.target.value_counts().to_dict() == {"<sales>": 30, "'+visits": 30}


@pytest.mark.parametrize("cell", ["=1+1", "@SUM(A1)", "\t=1", " -2+3", "a;=1", "a\n+1", '";=1'])
def test_no_cell_of_the_csv_is_a_formula_whatever_the_separator(cell):
    text = report_files.encode_forecast_csv(pd.DataFrame({cell: pd.Categorical([cell])}, AIR.index[:1])).decode()
    assert not any(part.strip('" ').startswith(tuple("=+-@")) for part in re.split(r"[,;\t\r\n]", text))


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blank_last_rows(rows=6).to_csv("air.csv")
    return tmp_path


def test_cli_passes_its_options_on(directory, capsys):
    blank_last_rows(rows=6).to_csv("air.csv", sep=";", decimal=",", date_format="%d/%m/%Y %H:%M")
    CONCEPTS.to_json("concepts.json")
    options = "--target PM25 --known wind,rain --lookback 24 --concepts concepts.json --set steps=30 --dayfirst --sep ;"
    assert cli.main(["report", "air.csv", *options.split(), "--levels", "50", "--out", "new/page.html"]) == 0
    expected = make_report(
        make_model("ConceptForecaster", known=["wind", "rain"]), blank_last_rows(rows=6), [50]
    ).forecast
    np.testing.assert_allclose(pd.read_csv("new/page-forecast.csv", index_col=0), expected)
    assert str(directory / "new" / "page.html") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("report nothing.csv", "nothing.csv"),
        ("report beijing/Aotizongxin", "Did you mean 'beijing/Aotizhongxin'?"),
        ("report air.csv", "with --target."),
        ("report air.csv --target pm52", "Did you mean 'pm25'?"),
        ("report air.csv --target pm25 --known pm25", "both in --target and in --known"),
        ("report air.csv --target pm25 wind", "one target"),
        ("report air.csv --target pm25 --horizon soon", "--horizon"),
        ("report air.csv --target pm25 --horizon -3", "horizon must be"),
        ("report air.csv --target pm25 --known wind --horizon 7", "--horizon 7 needs"),
        ("report air.csv --target pm25 --known --lookback 590", "needs 602 rows"),
        ("report air.csv --target pm25", "values in 'direction', 'factory', 'pressure', 'rain', 'wind'. Name those"),
        ("report air.csv --target pm25 --series wind town", "--series names 'town'"),
        ("report air.csv --target pm25 --encoding utf-32", "--encoding 'utf-32'"),
        ("report air.csv --target pm25 --levels 100", "levels must be"),
        ("report air.csv --target pm25 --set stepz=3", "Did you mean 'steps'?"),
        ("report air.csv --target pm25 --concepts air.csv", "concept set"),
        ("report air.csv --target pm25 --model CrossScaleNet --concepts x.json", "no parameter 'concepts'"),
        ("report air.csv --target pm25 --out air.csv", "overwrite an input"),
        ("report air.csv --target pm25 --out air.csv/page.html", "cannot be written"),
        ("report air.csv --target pm25 --out other.csv", "must end in .html"),
    ],
)
def test_invalid_input_prints_one_line(directory, capsys, arguments, message):
    assert cli.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and [path.name for path in directory.iterdir()] == ["air.csv"]


def test_the_input_is_not_overwritten_through_a_link(directory):
    before = (directory / "air.csv").read_bytes()
    (directory / "air-report-forecast.csv").symlink_to("air.csv")
    assert cli.main(["report", "air.csv", "--target", TARGET]) == 2
    assert (directory / "air.csv").read_bytes() == before


def test_help_imports_no_numeric_library():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-c",
        "from conceptscale.cli import main; main(['report', '--help'])",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--known" in result.stdout and not re.search(r"\| +(torch|pandas|numpy)$", result.stderr, re.M)


def test_a_data_set_supplies_default_options(real_data, directory):
    assert cli.main(["report", "epf/NP", "--model", "SaliencyForecaster", "--set", "steps=5", "--set", "terms=0"]) == 0
    entry = cs.datasets.describe("epf/NP")
    text = extract_text((directory / "NP-report.html").read_text())
    assert entry.credit in text and "rehearsal" in text
    assert len(pd.read_csv("NP-report-forecast.csv")[entry.target]) == entry.horizon
