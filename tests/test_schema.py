"""Column roles, encodings and statistics, on valid and malformed tables."""

import json

import numpy as np
import pandas as pd
import pytest

from conceptscale.data.panel import Panel, fit_panel
from conceptscale.data.schema import Schema, encode_frame, parse_frame
from conceptscale.data.windows import make_forecast_windows
from conceptscale.errors import InputError

ROW_COUNT = 120


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    columns = {
        "load": generator.integers(10, 90, ROW_COUNT).astype(float),
        "heat": generator.normal(10, 8, ROW_COUNT),
        "wind": generator.gamma(2, 1, ROW_COUNT),
        "sky": generator.choice(["clear", "cloudy", "None"], ROW_COUNT),
    }
    return pd.DataFrame(columns, pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h"))


def fit_schema_and_panel(table, **roles):
    schema = Schema.fit(table, **({"target": "load", "known": "heat"} | roles))
    return schema, Panel.from_frame(table, schema)


def assert_same_encoding(table, other):
    schema, panel = fit_schema_and_panel(table)
    other_schema, other_panel = fit_schema_and_panel(other)
    assert other_schema.channels == schema.channels
    np.testing.assert_array_equal(other_panel.values, panel.values)
    np.testing.assert_array_equal([other_schema.center, other_schema.scale], [schema.center, schema.scale])
    return " ".join(other_schema.notes)


def test_channels_are_targets_then_known_then_past(table):
    schema, panel = fit_schema_and_panel(table, known=["sky", "heat"])
    assert schema.channels == ("load", "sky=None", "sky=clear", "sky=cloudy", "heat", "wind")
    assert schema.channel_columns == ("load", "sky", "sky", "sky", "heat", "wind")
    assert [schema.get_role(name) for name in ("load", "sky=clear", "heat", "wind")] == [
        "target",
        "known",
        "known",
        "past",
    ]
    assert schema.is_flag("sky=None") and not schema.is_flag("load")
    np.testing.assert_allclose(schema.scale[0], table["load"].std(ddof=0))
    assert panel.values.flags.f_contiguous
    assert fit_schema_and_panel(table, past=[])[0].channels == ("load", "heat")


@pytest.mark.parametrize("dtype", ["int64", "uint8", "Int64", "Float32", "int32[pyarrow]", object, str, "category"])
def test_any_numeric_type_of_target(table, dtype):
    assert_same_encoding(table, table.astype({"load": int}).astype({"load": dtype}))


@pytest.mark.parametrize("dtype", ["boolean", object])
def test_booleans_with_missing_values(table, dtype):
    indicators = (table["load"] > 50).astype(dtype).mask(table["heat"] > 20)
    assert_same_encoding(
        table.assign(load=(table["load"] > 50).astype(float).mask(table["heat"] > 20)), table.assign(load=indicators)
    )


def test_order_of_rows_and_columns_changes_nothing(table):
    assert_same_encoding(table, table.sample(frac=1, random_state=0).iloc[:, ::-1])
    assert_same_encoding(table, table[::-1].astype({"sky": "category"}))


def test_the_callers_table_is_not_changed(table):
    table.iloc[3, 1] = np.inf
    table.iloc[4, 2] = -9999
    original = table.copy()
    _, panel = fit_schema_and_panel(table)
    panel.values[:] = 0
    pd.testing.assert_frame_equal(table, original)


@pytest.mark.parametrize(
    "sentinel", [-9999, -999, 999_999, 2**31 - 1, float(np.float32(-999.9)), np.inf, -np.inf, 9.96921e36]
)
@pytest.mark.parametrize("column", ["load", "heat", "wind"])
def test_sentinels_and_infinities_are_missing_values(table, column, sentinel):
    rows = np.arange(ROW_COUNT) % 7 == 3
    notes = assert_same_encoding(
        *(table.assign(**{column: table[column].mask(rows, value)}) for value in (np.nan, sentinel))
    )
    assert "17 " in notes and repr(column) in notes


def test_a_sentinel_first_seen_after_training(table):
    schema, _ = fit_schema_and_panel(table)
    table.iloc[5, :3] = [999_999, -9999, 5_000]
    panel = Panel.from_frame(table, schema)
    np.testing.assert_array_equal(panel.values[5, [0, 1, -1]], [np.nan, np.nan, 5_000])
    assert "-9999 in 'heat'" in " ".join(panel.notes)


@pytest.mark.parametrize("value_range", [(1_010, 1_015), (0, 600), (10, 90), (0, 10), (-2_000, 9_000), (1e10, 2e10)])
def test_a_real_999_is_kept(table, value_range):
    table["load"] = np.append(np.linspace(*value_range, ROW_COUNT - 1), 999)
    assert fit_schema_and_panel(table)[1].values[-1, 0] == 999


@pytest.mark.parametrize("value", [999, 999.99, 9_999])
@pytest.mark.parametrize("count", [1, 40])
def test_spikes_that_resemble_a_sentinel_are_kept_and_noted(table, value, count):
    table.iloc[:count, 0] = value
    schema, panel = fit_schema_and_panel(table)
    np.testing.assert_array_equal(panel.values[:, 0], table.load)
    assert f" of {value} in 'load', far above the rest" in str(schema.notes)


def test_999_is_kept_whatever_the_scale_of_its_column(table):
    table["load"] = np.append(np.linspace(0, 0.01, ROW_COUNT - 1), 999)
    assert fit_schema_and_panel(table)[1].values[-1, 0] == 999


def test_a_saved_ceiling_still_applies(table):
    record = fit_schema_and_panel(table)[0].to_dict()
    record["encodings"][0][-1] = 998.9
    assert np.isnan(Panel.from_frame(table.assign(load=999), Schema.from_dict(record)).values[:, 0]).all()


def test_a_spike_of_999_after_training_is_kept(table):
    schema, _ = fit_schema_and_panel(table)
    table.iloc[5, 0] = 999
    assert Panel.from_frame(table, schema).values[5, 0] == 999


@pytest.mark.parametrize("marker", ["x", 1.0])
def test_a_blank_in_a_column_of_events_means_no_event(table, marker):
    events = np.arange(ROW_COUNT) % 10 == 3
    table["offer"] = pd.Series(marker, table.index).where(events)
    schema, panel = fit_schema_and_panel(table, known="offer")
    assert len(schema.channels[schema.known_channels]) == 2 and "'offer' is mostly blank" in str(schema.notes)
    np.testing.assert_array_equal(panel.filled[:, schema.known_channels], np.c_[~events, events])
    np.testing.assert_array_equal(Panel.from_frame(table.drop(table.index[4]), schema).filled[4, 1:3], [1, 0])
    assert (
        Panel.from_frame(table.assign(offer=np.nan), schema).values[:, schema.get_channel_index("offer=(blank)")].all()
    )


@pytest.mark.parametrize(
    ("usual", "unusual"), [(0, 1), (1, 0), (False, True), (0, 0.25), ("no", "yes"), ("open", "closed")]
)
def test_a_blank_in_a_known_flag_takes_its_resting_value(table, usual, unusual):
    table["flag"] = pd.Series([usual] * 4 + [unusual], dtype=object).to_numpy()[np.arange(ROW_COUNT) % 5]
    table = table.infer_objects()
    schema = Schema.fit(table, "load", known="flag")
    blank = table.assign(flag=table.flag.where(np.arange(ROW_COUNT) % 5 == 4))
    np.testing.assert_array_equal(Panel.from_frame(blank, schema).filled, Panel.from_frame(table, schema).filled)
    windows = make_forecast_windows(table[:103], blank[103:], schema, 8, 4)
    assert windows.panel.notes[0].startswith("Took 3 blanks in 'flag' in future as ")
    np.testing.assert_array_equal(
        windows.panel.filled[-4:, schema.known_channels],
        Panel.from_frame(table, schema).values[103:107, schema.known_channels],
    )


@pytest.mark.parametrize(
    "restate",
    [
        lambda times: times.strftime("%F"),
        lambda times: times.strftime("%H:%M"),
        lambda times: times.strftime("%Y%m%d").astype(int),
        lambda times: times.strftime("%b %Y"),
        lambda times: (times - pd.Timedelta("5h")).strftime("%d/%m/%Y"),
        lambda times: times.date,
        lambda times: times.day_name(),
        lambda times: times.day_of_week,
        lambda times: times.year,
        lambda times: times.hour + 1,
        lambda times: (times - pd.Timestamp("1899-12-30")).days,
    ],
)
def test_a_column_that_restates_the_timestamp_is_ignored_unless_named(restate):
    times = pd.date_range("2023-12-01", periods=2_000, freq="h")
    daily_values = np.random.default_rng(0).normal(size=367)[times.day_of_year]
    table = pd.DataFrame({"y": 1.0, "daily": daily_values, "x": restate(times)}, times)
    schema = Schema.fit(table.assign(launched=times > "2024-01-10"), "y")
    assert schema.past == ("daily", "launched")
    assert "Left out column 'x', which only repeats the date or the time." in schema.notes
    assert Schema.fit(table, "y", known="x").known == ("x",)


def test_a_series_key_of_several_columns(table):
    keys = [("north", 2), ("north", 10), ("south", 2)]
    shops = pd.concat(table.assign(region=region, store=store, load=store) for region, store in keys[::-1])
    schema, panel = fit_schema_and_panel(shops, series=["region", "store"])
    assert panel.series_names == tuple(keys)
    assert panel.values[panel.bounds[:-1], 0].tolist() == [2, 10, 2]
    assert schema.past == ("sky", "wind")
    assert Schema.from_dict(json.loads(json.dumps(schema.to_dict()))).series == ("region", "store")
    columns = schema.split_series_names(pd.Series(keys[::-1]))
    assert list(zip(columns["region"], columns["store"], strict=True)) == keys[::-1]
    assert Schema.fit(shops[shops.store == 2], "load", series=["region"]).series == "region"
    with pytest.raises(InputError, match="has no 'store'"):
        Schema.fit(shops.assign(store=shops.store.where(shops.store == 2)), "load", series=["region", "store"])


def test_a_missing_series_column_is_suggested(table):
    shops = pd.concat([table.assign(shop="north"), table.assign(shop="south", load=table.load + 1)])
    with pytest.raises(InputError, match="'shop' looks like that column"):
        fit_schema_and_panel(shops)


def test_words_among_numbers(table):
    rows = np.arange(ROW_COUNT) % 4 == 0
    with_words = table.assign(heat=table["heat"].astype(object).mask(rows, "offline"))
    assert "30 infinite or unreadable values" in assert_same_encoding(
        table.assign(heat=table["heat"].mask(rows)), with_words
    )


@pytest.mark.parametrize("column", ["load", "heat"])
@pytest.mark.parametrize("rows", [1, ROW_COUNT])
def test_numbers_that_cannot_be_parsed_are_an_error(table, column, rows):
    text = table[column].astype(str)
    table[column] = text.mask(np.arange(ROW_COUNT) < rows, text.str.replace(".", ","))
    with pytest.raises(InputError, match=rf"'{column}'.*\d,\d"):
        fit_schema_and_panel(table)


def test_duplicate_timestamps_that_agree_are_merged(table):
    assert "Merged 30 rows" in assert_same_encoding(table, pd.concat([table, table[:20], table[:10]]))
    duplicate = table[5:6].assign(load=np.nan, heat=table["heat"].iloc[5] + 2, sky="cloudy")
    expected = table.copy()
    expected.iloc[5, 1] += 1
    np.testing.assert_allclose(
        fit_schema_and_panel(pd.concat([table, duplicate]))[1].values, fit_schema_and_panel(expected)[1].values
    )


def test_duplicate_timestamps_that_disagree_are_an_error(table):
    with pytest.raises(InputError, match=r"2024-01-01 05:00.*'load'.*series=.*aggregate"):
        fit_schema_and_panel(pd.concat([table, table[5:6].assign(load=1)]))


def test_unusable_columns_are_excluded_with_a_note(table):
    generator = np.random.default_rng(1)
    unusable = {
        "No": np.arange(ROW_COUNT) + 1,
        "countdown": np.arange(ROW_COUNT)[::-1] * 3_600,
        "shuffled": generator.permutation(ROW_COUNT),
        "order_id": generator.integers(10**12, size=ROW_COUNT),
        "unique_id": [f"row-{index}" for index in range(ROW_COUNT)],
        "site": "north",
        "zero": 0,
        "blank": np.nan,
        "nothing": None,
        "dead": -9999,
        "written": table.index,
        "lists": [[index] for index in range(ROW_COUNT)],
    }
    notes = assert_same_encoding(table, table.assign(**unusable))
    assert all(repr(name) in notes for name in unusable)
    kept = table.assign(total=table["load"].cumsum())
    assert fit_schema_and_panel(kept)[0].past == ("sky", "total", "wind")
    assert fit_schema_and_panel(table.assign(**unusable), past=["No", "zero", "blank"])[0].past == ("No", "zero")


@pytest.mark.parametrize("value", [0, 0.1, 1e10, 1e-10])
def test_a_constant_target_has_a_scale_of_its_magnitude(table, value):
    assert fit_schema_and_panel(table.assign(load=value))[0].scale[0] == (value or 1)


def test_categories_are_bounded_and_unseen_ones_are_zero(table):
    table["sky"] = [f"kind {index % 40:02}" for index in range(ROW_COUNT)]
    schema, _ = fit_schema_and_panel(table, past="sky")
    assert len(schema.channels) == 2 + 24 and "24 commonest" in schema.notes[0]
    values = Panel.from_frame(table[:3].assign(sky=["new", None, " kind 01"]), schema).values[:, 2:]
    np.testing.assert_array_equal(values.sum(axis=1), [0, np.nan, 1])


def test_declared_categories_of_numbers_persist_after_a_change_of_type(table):
    table["sky"] = np.arange(ROW_COUNT) % 3
    schema, panel = fit_schema_and_panel(table.astype({"sky": "category"}))
    assert "sky=2" in schema.channels
    np.testing.assert_array_equal(Panel.from_frame(table.astype({"sky": float}), schema).values, panel.values)


def test_names_that_are_not_text(table):
    table.columns = [6, 0, 2.5, ("a", "b")]
    schema, panel = fit_schema_and_panel(table, target=np.int64(6), known=0)
    assert (schema.targets, schema.known, schema.target_labels) == (("6",), ("0",), (6,))
    loaded = Schema.from_dict(json.loads(json.dumps(schema.to_dict(), allow_nan=False)))
    assert loaded == schema
    np.testing.assert_array_equal(Panel.from_frame(table, loaded).values, panel.values)


def test_names_may_differ_in_case_spaces_and_accents(table):
    schema, panel = fit_schema_and_panel(table)
    renamed = table.rename(columns={"load": " LOAD ", "heat": "Héat"})
    np.testing.assert_array_equal(Panel.from_frame(renamed, schema).values, panel.values)
    assert fit_schema_and_panel(renamed)[0].target_labels == ("load",)


def test_one_column_is_never_substituted_for_another(table):
    schema, _ = fit_schema_and_panel(table.rename(columns={"wind": "Heat"}))
    with pytest.raises(InputError, match="no column 'Heat'"):
        Panel.from_frame(table, schema)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"target": "laod"}, "Did you mean 'load'"),
        ({"known": ["haet"]}, "Did you mean 'heat'"),
        ({"series": "skye"}, "Did you mean 'sky'"),
        ({"known": ["heat", "LOAD"]}, "Remove it from known="),
        ({"past": "heat"}, "both in known= and in past="),
        ({"target": []}, "target="),
        ({"target": "sky"}, "'sky' must hold numbers"),
    ],
)
def test_invalid_roles(table, roles, message):
    with pytest.raises(InputError, match=message):
        fit_schema_and_panel(table, **roles)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table[:0], "no rows"),
        (lambda table: table[:1], "two different times"),
        (lambda table: table.to_numpy(), "must be a pandas DataFrame"),
        (lambda table: table.assign(load=np.nan), "'load' has no usable value"),
        (lambda table: table.set_axis(table.index.where(table["load"] > 20)), "no time in row"),
        (lambda table: table.rename(columns={"wind": "heat"}), "2 columns that could be 'heat'"),
        (lambda table: table.assign(**{"sky=clear": table["wind"]}), "'sky=clear' is the name"),
    ],
)
def test_invalid_tables(table, corrupt, message):
    with pytest.raises(InputError, match=message):
        fit_schema_and_panel(corrupt(table))


def test_fit_panel_equals_a_schema_fit_followed_by_encoding(table):
    table = pd.concat([table.drop(table.index[7]), table[:3]]).sample(frac=1, random_state=0)
    schema, expected = fit_schema_and_panel(table)
    panel = fit_panel(parse_frame(table, "load", known="heat"))
    assert panel.schema == schema
    assert panel.times.equals(expected.times)
    np.testing.assert_array_equal(panel.values, expected.values)


def test_refit_keeps_the_channels(table):
    schema, _ = fit_schema_and_panel(table[:60])
    refitted = schema.refit(encode_frame(table.assign(sky="fog", extra=table["wind"]), schema))
    assert refitted.channels == schema.channels and (refitted.scale > 0).all()
    assert refitted.center[0] == pytest.approx(table["load"].mean())
