"""Dask DataFrames give the results of one machine, whatever their partitioning."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.base import clone

import conceptscale as cs
from conceptscale import cli, pipeline
from conceptscale.files import write_directory_atomically
from conceptscale.forecasters.distributed import partitions, sampling
from conceptscale.forecasters.input_checks import RangeWarning
from conceptscale.forecasters.totals import IncompleteTotalWarning

pytestmark = pytest.mark.filterwarnings("ignore::conceptscale.forecasters.totals.IncompleteTotalWarning")
DAYS = pd.date_range("2024-09-01", periods=125, name="date")
HORIZON = 7
SERIES = ["region", "store"]


def simulate_stores(store_count):
    "Stores of many sizes and lengths, with counts, missing values, an outlier, and two that end early."
    generator = np.random.default_rng(0)
    tables = []
    for store in range(store_count):
        days = DAYS[3 * store % 50 : len(DAYS) - {2: 3, 5: 40}.get(store, 0)]
        promotion = 1 * (generator.random(len(days)) < 0.15)
        mean = [0.4, 5, 80, 900][store % 4] * (1 + 0.3 * (days.day_of_week == 5) + 0.5 * promotion)
        sales = generator.poisson(mean).astype(float)
        sales[10 : 10 + store % 3] = np.nan
        sales[30] *= 1 + 5 * (store == 3)
        columns = {"region": "NSW"[store % 3], "store": f"{store:03}", "sales": sales, "promotion": promotion}
        tables.append(pd.DataFrame(columns, days))
    return pd.concat(tables)


def split_horizon(table):
    is_future = table.groupby("store").cumcount(ascending=False).to_numpy() < HORIZON
    return table[~is_future], table[is_future].drop(columns="sales")


def make_partitions(table, count):
    "`table` in shuffled rows and `count` partitions, of which the first and the last are empty."
    rows = dd.from_pandas(table.sample(frac=1, random_state=count), npartitions=count - 2, sort=False)
    empty = dd.from_pandas(table.iloc[:0], npartitions=1)
    return dd.concat([empty, rows, empty])


def assert_same_rows(result, expected, keys=SERIES, rtol=1e-7):
    first, second = (
        table.reset_index().astype(dict.fromkeys(keys, str)).sort_values([*keys, table.index.name], ignore_index=True)
        for table in (result, expected)
    )
    pd.testing.assert_frame_equal(first, second, rtol=rtol, atol=1e-8)


@pytest.fixture(autouse=True)
def use_one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="module")
def tables():
    "The history, and a future with two new series. The second also has rows from before every origin."
    history, future = split_horizon(simulate_stores(12))
    new = pd.DataFrame({"region": "N", "store": "new", "promotion": 0}, DAYS[-HORIZON:])
    long = pd.DataFrame({"region": "S", "store": "long", "promotion": 0}, DAYS)
    return history, pd.concat([future, new, long])


@pytest.fixture(scope="module")
def model(tables):
    return cs.ConceptForecaster("sales", "promotion", series=SERIES, horizon=HORIZON, country="US").fit(tables[0])


@pytest.mark.parametrize("count", [3, 20])
def test_forecasts_equal_those_of_one_machine(model, tables, count):
    arguments = {"levels": [80], "quantiles": [0.5]}
    result = model.predict(*(make_partitions(table, count + index) for index, table in enumerate(tables)), **arguments)
    computed = result.compute()
    assert_same_rows(computed, model.predict(*tables, **arguments))
    assert result.dtypes.to_dict() == computed.dtypes.to_dict()


def test_a_forecast_does_not_depend_on_the_other_series_of_its_batch(model, tables, monkeypatch):
    monkeypatch.setattr(partitions, "MAX_BATCH_SERIES", 1)
    settings = {model.concept_set_.names[0]: 1.0}
    result = model.predict(dd.from_pandas(tables[0], npartitions=1), tables[1], [95], settings)
    assert_same_rows(result.compute(), model.predict(*tables, [95], settings))


def test_results_are_lazy_and_keep_the_model_as_it_was(model, tables, tmp_path):
    def reject_computation(*arguments, **options):
        raise AssertionError("A lazy result was computed.")

    model.save(tmp_path / "model")
    copy = cs.load(tmp_path / "model")
    history = make_partitions(tables[0].reset_index(), 4)
    with dask.config.set(scheduler=reject_computation):
        forecast = copy.predict(history, tables[1])
        assert isinstance(copy.predict_total(history, tables[1], by="region", freq="W"), dd.DataFrame)
        assert "sales" in repr(copy.explain(history, tables[1]))
    copy.set_params(target_bounds=(0, 1))
    assert_same_rows(forecast.compute(), model.predict(*tables))


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: make_partitions(table.reset_index().astype({"date": str}), 5),
        lambda table: make_partitions(table, 5).astype({"store": "category", "region": "category"}),
        lambda table: dd.from_pandas(table.reset_index().set_index("store"), npartitions=3),
        lambda table: dd.from_pandas(pd.concat([table, table[:20]]).assign(unused=[[]] * (len(table) + 20)), 3),
    ],
    ids=["text dates", "unknown categories", "series index", "duplicate rows"],
)
def test_column_types_may_differ_between_history_and_future(model, tables, convert):
    assert_same_rows(model.predict(convert(tables[0]), tables[1]).compute(), model.predict(*tables))


@pytest.mark.parametrize(("by", "freq"), [(None, None), ("region", "10D"), (SERIES, "W")])
def test_totals_and_their_intervals_equal_those_of_one_machine(model, tables, by, freq):
    arguments = {"by": by, "freq": freq, "levels": [80], "quantiles": [0.5]}
    expected = model.predict_total(*tables, **arguments)
    with pytest.warns(IncompleteTotalWarning):
        result = model.predict_total(*(make_partitions(table, 4) for table in tables), **arguments).compute()
    pd.testing.assert_frame_equal(result, expected, check_dtype=False, rtol=1e-7)
    assert result.attrs["is_complete"] == expected.attrs["is_complete"]


def test_explanations_equal_those_of_one_machine(model, tables):
    expected = model.explain(*tables)
    result = model.explain(*(make_partitions(table, 5) for table in tables))
    for name in ("base", "forecast", "components", "all_components", "contributions"):
        first, second = (pd.DataFrame(table) for table in (getattr(result, name).compute(), getattr(expected, name)))
        pd.testing.assert_frame_equal(first, second, check_like=True, atol=1e-8)
    for series in (None, ("W", "002"), ("S", "long")):
        assert result.to_text(series) == expected.to_text(series)
    assert result.plot(("N", "003")).axes
    with pytest.raises(cs.InputError, match="no series"):
        result.to_text(("N", "absent"))


def test_the_twelve_components_are_chosen_over_all_partitions():
    generator = np.random.default_rng(0)
    table = pd.concat(
        pd.DataFrame({"unique_id": index, "y": generator.normal(100, 1, 125)}, DAYS) for index in range(14)
    )
    starts = [(index, day) for index in range(14) for day in DAYS[[20 + index, 50 + index, 80 + index, -3]]]
    events = pd.DataFrame([{"name": f"fair {index}", "unique_id": index, "start": day} for index, day in starts])
    for index, day in starts:
        table.loc[(table.unique_id == index) & (table.index == day), "y"] += 30 + 5 * index
    history = table[table.index < DAYS[-HORIZON]]
    model = cs.ConceptForecaster("y", horizon=HORIZON, events=events).fit(history)
    expected = model.explain(history)
    assert expected.all_components.shape[1] > expected.components.shape[1] == 12
    result = model.explain(make_partitions(history, 5)).components.compute()
    pd.testing.assert_frame_equal(result, expected.components, check_like=True, atol=1e-8)


def test_a_small_table_is_fitted_whole(model, tables):
    fitted = clone(model).fit(make_partitions(tables[0], 5))
    assert fitted.notes_ == model.notes_
    assert_same_rows(fitted.predict(*tables, [80]), model.predict(*tables, [80]))


def test_the_sample_is_bounded_and_does_not_depend_on_the_partitioning(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 4_000)
    history, future = split_horizon(simulate_stores(150))
    history = history.assign(kind=np.where(history.store == "077", "rare", "usual"))
    events = pd.DataFrame({"name": ["fair"], "store": "101", "start": DAYS[60]})
    model = cs.ConceptForecaster("sales", ["promotion", "kind"], [], "store", horizon=HORIZON, events=events)
    samples = [
        sampling.collect_training_rows(model, table, future)
        for table in (history, make_partitions(history, 9).astype({"store": "category"}))
    ]
    assert_same_rows(samples[0][0], samples[1][0], [*SERIES, "kind"])
    train, validation, notes = samples[0]
    assert 3_800 < len(train) <= 4_000 and "of the 150 series" in notes[0]
    assert {"077", "101"} <= set(train.store) == set(validation.store)
    assert (train.sales.max(), train.index.min()) == (history.sales.max(), history.index.min())


def test_series_outside_the_sample_are_forecast(model, tables, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 600)
    history = make_partitions(tables[0], 4)
    fitted = clone(model).fit(history)
    assert sum("sample" in note for note in fitted.refit(history).notes_) == 1
    assert_same_rows(fitted.predict(history, tables[1]).compute(), fitted.predict(*tables))


def test_cross_validation_equals_that_of_one_machine(tables):
    model = cs.ConceptForecaster("sales", past=[], series=SERIES, horizon=HORIZON)
    short = tables[0][-4:].assign(store="short")
    history = pd.concat([tables[0][tables[0].store != "005"], short])
    expected = cs.cross_validate(model, history, n_windows=1)
    result = cs.cross_validate(model, make_partitions(history, 9), n_windows=1)
    assert_same_rows(result.forecasts.compute().set_index("time"), expected.forecasts.set_index("time"))
    pd.testing.assert_frame_equal(result.summarize_by("step"), expected.summarize_by("step"))
    assert result.notes == expected.notes != () and repr(result) == repr(expected)
    assert len(result.to_utilsforecast().compute()) == len(expected.forecasts) and result.plot().axes


def test_a_network_with_two_targets_and_a_time_zone(tables, tmp_path):
    history, future = (table.tz_localize("Europe/Paris") for table in tables)
    history = history.assign(returns=history.sales / 10 + 1)
    arguments = {"series": "store", "lookback": 14, "horizon": HORIZON, "steps": 5, "device": "cpu"}
    model = cs.SaliencyForecaster(["sales", "returns"], "promotion", [], **arguments).fit(history)
    partitioned = make_partitions(history, 4)
    with warnings.catch_warnings(action="ignore", category=RangeWarning):
        expected = model.predict(history, future, [80])
        assert_same_rows(model.predict(partitioned, future, [80]).compute(), expected, ["store"], rtol=1e-3)
    explained = model.explain(partitioned, future, target="returns").forecast.compute().sort_index()
    np.testing.assert_allclose(explained, expected.returns, rtol=1e-3, atol=1e-3)
    pipeline.write_forecasts(model, partitioned, tmp_path / "out", future)
    assert pd.read_parquet(tmp_path / "out/components").target.value_counts().tolist() == [len(expected)] * 2


def test_one_series_in_several_partitions(tables):
    history = tables[0].query("store == '003'")[["sales"]]
    partitioned = make_partitions(history, 5)
    model = cs.ConceptForecaster("sales", horizon=HORIZON).fit(partitioned)
    assert_same_rows(model.predict(partitioned).compute(), model.predict(history), [])
    pd.testing.assert_frame_equal(model.explain(partitioned).components.compute(), model.explain(history).components)


def test_invalid_tables_are_rejected(model, tables):
    history = make_partitions(tables[0], 12)
    future = tables[1]
    calls = {
        "no column 'promotion'": lambda: model.predict(history.drop(columns="promotion"), future),
        "future has no row of series": lambda: model.predict(history, future[future.store != "004"]).compute(),
        "history has no rows": lambda: model.predict_total(history[history.sales < 0], future).compute(),
        "train has no rows": lambda: clone(model).fit(history[history.sales < 0]),
        "has no 'store'": lambda: model.predict(history.assign(store=None), future).compute(),
        "is a Dask DataFrame": lambda: model.backtest(history),
        "must be a DataFrame": lambda: model.predict(history, "future.parquet"),
    }
    for message, call in calls.items():
        with pytest.raises(cs.InputError, match=message):
            call()
    with pytest.warns(RangeWarning, match="promotion"):
        model.predict(history, future.assign(promotion=5)).partitions[-1].compute()


def test_the_proposer_is_not_sent_to_the_workers(model):
    copy = partitions.pickle.loads(partitions.pack_model(model))
    copy.concepts = {"api_key": "secret-value"}
    assert b"secret-value" not in partitions.pack_model(copy) and copy.concepts


# The command


def run_command(*arguments):
    return cli.main(["forecast", *map(str, arguments)])


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def saved_model(model, tmp_path):
    model.save(tmp_path / "sales.model")
    return tmp_path / "sales.model"


@pytest.fixture
def sales_directory(tables, tmp_path):
    "The history and the future as one table, in a directory for each store."
    pd.concat(tables).reset_index().to_parquet(tmp_path / "sales", partition_cols="store")
    return tmp_path / "sales"


def test_the_command_writes_forecasts_and_components(model, tables, saved_model, sales_directory, tmp_path):
    out = tmp_path / "out"
    for _ in range(2):
        assert run_command(sales_directory, "--model", saved_model, "--out", out, "--quantiles", 0.5) == 0
    forecast = pd.read_parquet(out / "forecast").set_index("date")
    assert_same_rows(forecast, model.predict(*tables, [80, 95], quantiles=[0.5]))
    files = sorted((out / "components").iterdir())
    assert len(files) > 1 and all(pq.read_schema(file) == pq.read_schema(files[0]) for file in files)
    components = pd.read_parquet(out / "components").set_index(["date", *SERIES])
    assert components.index.equals(forecast.set_index(SERIES, append=True).index)
    np.testing.assert_allclose(components.sum(axis=1), forecast.sales, atol=1e-8)


def test_the_command_fits_a_csv_file_and_skips_series_without_a_plan(tables, tmp_path, capsys):
    history, future = tables
    future = future[~future.store.isin(["004", "long"]) & ((future.store != "007") | (future.index < DAYS[-5]))]
    history.to_csv(tmp_path / "history.csv")
    future.to_parquet(tmp_path / "future.parquet")
    options = [tmp_path / "history.csv", "--future", tmp_path / "future.parquet", "--out", tmp_path / "out"]
    columns = ["--target", "sales", "--known", "promotion", "--series", "region,store"]
    assert run_command(*options, *columns, "--save-model", tmp_path / "model", "--no-components") == 0
    assert "Skipped 2 series" in capsys.readouterr().out and not (tmp_path / "out/components").exists()
    skipped = json.loads((tmp_path / "out/_manifest.json").read_text())["skipped"]
    assert [entry["series"] for entry in skipped] == [["S", "004"], ["S", "007"]]
    model = cs.load(tmp_path / "model")
    expected = model.predict(*(table[~table.store.isin(["004", "007"])] for table in (history, future)), [80, 95])
    assert model.horizon_ == HORIZON
    assert_same_rows(pd.read_parquet(tmp_path / "out/forecast").set_index("date"), expected)


def test_a_failed_run_keeps_the_previous_output(saved_model, sales_directory, tmp_path, full_disk, capsys):
    options = [sales_directory, "--model", saved_model, "--out", tmp_path / "out"]
    assert run_command(*options) == 0
    before = read_files(tmp_path)
    with full_disk(1_000):
        assert run_command(*options) == 2
    assert read_files(tmp_path) == before
    damaged = next((sales_directory / "store=009").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-20])
    assert run_command(*options) == 2
    assert read_files(tmp_path) == before | {damaged.relative_to(tmp_path): damaged.read_bytes()}


def test_the_command_replaces_no_other_file(saved_model, sales_directory, tmp_path, capsys):
    (tmp_path / "documents/forecast").mkdir(parents=True)
    (tmp_path / "documents/forecast/part-1.parquet").write_text("not written by this command")
    before = read_files(tmp_path)
    rejected = {
        "not from an earlier forecast": ["--out", tmp_path / "documents"],
        "overlaps": ["--out", sales_directory / "out"],
        "is replaced whole": ["--out", tmp_path / "out", "--save-model", tmp_path / "out/model"],
        "cannot be replaced": ["--out", tmp_path / "documents/forecast/part-1.parquet"],
        "would change an input": ["--save-model", sales_directory / "model"],
        "--horizon cannot change": ["--horizon", 3],
    }
    for message, options in rejected.items():
        assert run_command(sales_directory, "--model", saved_model, *options) == 2
        assert message in capsys.readouterr().err
    assert read_files(tmp_path) == before


def test_a_directory_that_a_killed_writer_left_aside_is_restored(tmp_path):
    (tmp_path / ".out.previous").mkdir()
    (tmp_path / ".out.previous/old.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_directory_atomically(tmp_path / "out") as directory:
        (directory / "new.txt").write_text("new")
        raise KeyboardInterrupt
    assert read_files(tmp_path / "out") == {Path("old.txt"): b"old"}


def test_a_table_in_memory_needs_no_dask(tables, saved_model, tmp_path):
    pd.concat(tables).to_csv(tmp_path / "sales.csv")
    arguments = ["forecast", str(tmp_path / "sales.csv"), "--model", str(saved_model), "--out", str(tmp_path / "out")]
    script = f"import sys; from conceptscale.cli import main; sys.exit(main({arguments}) or 'dask' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert "007" in set(pd.read_parquet(tmp_path / "out/forecast").store)
