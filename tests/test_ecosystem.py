"""Polars and Arrow tables as input, and results in the layout of utilsforecast."""

from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib import pyplot
from sklearn.base import clone
from utilsforecast import losses
from utilsforecast.evaluation import evaluate
from utilsforecast.plotting import plot_series

import conceptscale as cs

MONTHS = pd.date_range("2018-01-01", periods=60, freq="MS")
ORIGIN = MONTHS[-6]
EVENTS = pd.DataFrame({"name": "fair", "start": MONTHS[[7, 20, 41, 56]]})
CONVERTERS = {
    "polars": lambda table: pl.from_pandas(table).with_columns(pl.col(pl.Datetime).cast(pl.Date)),
    "lazy polars": lambda table: pl.from_pandas(table).lazy(),
    "arrow": lambda table: CONVERTERS["polars"](table).to_arrow(),
    "record batch": lambda table: pa.RecordBatch.from_pandas(table, preserve_index=False),
}


@pytest.fixture(scope="module")
def sales():
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"region": "north", "store": np.repeat(["a", "b"], 60), "month": np.tile(MONTHS, 2)})
    table["price"] = generator.uniform(1, 2, 120)
    table["sold"] = 100 - 20 * table.price + 30 * table.month.isin(EVENTS.start) + generator.normal(0, 1, 120)
    return table


@pytest.fixture(scope="module")
def tables(sales):
    return sales[sales.month < ORIGIN], sales[sales.month >= ORIGIN]


@pytest.fixture(scope="module")
def model(tables):
    return cs.ConceptForecaster("sold", "price", series=["region", "store"], horizon=6, events=EVENTS).fit(tables[0])


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=list(CONVERTERS))
def test_other_libraries_tables_give_the_results_of_pandas(model, sales, tables, convert, tmp_path):
    clone(model).set_params(events=convert(EVENTS)).fit(convert(tables[0])).save(tmp_path / "model")
    edited = tables[1].assign(price=1.5)
    calls = [
        lambda model, history, future, *_: model.predict(history, future, [80]),
        lambda model, history, future, *_: model.predict_total(history, future, by="region"),
        lambda model, history, future, *_: model.explain_error(history, future, future).components,
        lambda model, history, future, edited, _: model.what_if(history, future, edited).contributions,
        lambda model, *tables: model.backtest(tables[-1]),
    ]
    for call in calls:
        result = call(cs.load(tmp_path / "model"), *map(convert, (*tables, edited, sales)))
        pd.testing.assert_frame_equal(result, call(model, *tables, edited, sales))


def test_the_report_and_cross_validation_take_polars(model, sales, tables):
    planned = CONVERTERS["polars"](sales.assign(sold=sales.sold.mask(sales.month >= ORIGIN)))
    np.testing.assert_allclose(cs.make_report(model, planned).forecast.sold, model.predict(*tables).sold, rtol=0.01)
    first, second = (cs.cross_validate(model, table, 1).summary() for table in (pl.from_pandas(sales), sales))
    pd.testing.assert_frame_equal(first, second)


def test_utilsforecast_scores_and_plots_a_forecast(model, sales, tables):
    forecast = model.predict(*tables, levels=[80])
    table = model.to_utilsforecast(forecast, actual=sales)
    train = model.to_utilsforecast(actual=tables[0])
    assert list(train) == ["unique_id", "ds", "y"] and set(table.unique_id) == {"north/a", "north/b"}
    metrics = [losses.mae, partial(losses.mase, seasonality=12), losses.coverage, losses.mqloss]
    scores = evaluate(table, metrics, train_df=train, level=[80], agg_fn="mean").set_index("metric").ConceptForecaster
    assert scores["mae"] == pytest.approx(np.abs(forecast.sold.to_numpy() - tables[1].sold).mean())
    is_covered = tables[1].sold.between(forecast["sold-lo-80"].to_numpy(), forecast["sold-hi-80"].to_numpy())
    assert scores.notna().all() and scores["coverage_level80"] == pytest.approx(is_covered.mean())
    figure = plot_series(train, model.to_utilsforecast(forecast), level=[80])
    assert [len(axes.lines) for axes in figure.axes] == [2, 2]
    pyplot.close(figure)


def test_utilsforecast_scores_a_cross_validation_as_its_summary_does(model, sales):
    result = cs.cross_validate(model, sales, n_windows=2)
    table = result.to_utilsforecast()
    assert sorted(set(table.cutoff)) == list(MONTHS[[-13, -7]])
    scores = evaluate(table, [losses.mae]).drop(columns=["unique_id", "cutoff", "metric"]).mean()
    pd.testing.assert_series_equal(scores, result.summary().mae, check_names=False)
    assert list(model.to_utilsforecast(model.backtest(sales))) == list(table)[:5]


@pytest.mark.filterwarnings("error::UserWarning")
def test_dask_frames_are_converted_by_partition(model, sales, tables):
    expected = model.to_utilsforecast(model.predict(*tables), sales)
    partitioned = dd.from_pandas(sales, npartitions=5)
    forecast = model.predict(partitioned[partitioned.month < ORIGIN], tables[1])
    for actual in (sales, partitioned):
        table = model.to_utilsforecast(forecast, actual).compute().sort_values(["unique_id", "ds"], ignore_index=True)
        pd.testing.assert_frame_equal(table, expected, check_dtype=False)


def test_invalid_conversions_are_rejected(model, sales):
    ambiguous = sales.assign(region=np.repeat(["a/b", "a"], 60), store=np.repeat(["c", "b/c"], 60))
    for message, arguments in {"Pass a result": {}, "unique_id 'a/b/c'": {"actual": ambiguous}}.items():
        with pytest.raises(cs.InputError, match=message):
            model.to_utilsforecast(**arguments)
    with pytest.raises(cs.InputError, match="no target 'sales'"):
        model.to_utilsforecast(actual=sales, target="sales")
