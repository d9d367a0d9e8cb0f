"""Reading files, and parsing the time columns of in-memory frames."""

import bz2
import datetime
import gzip
import lzma
import re
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conceptscale import InputError, read_table
from conceptscale.io import reader
from conceptscale.io.timestamps import parse_timestamps, set_time_index

TIMES = pd.date_range("2024-01-12 10:00", periods=30, freq="h", name="time")
CLEAN = pd.DataFrame(
    {
        "load": np.arange(30) * 123.25 - 500,
        "température": [np.nan if row == 4 else row / 2 for row in range(30)],
        "sky": ["None", "Grêle", "Rain"] * 10,
        "open": [True, False] * 15,
    },
    TIMES,
)
CSV = CLEAN.to_csv(lineterminator="\n")
HEADER, BODY = CSV.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read_content(content, *arguments, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, *arguments, **options)

    return read_content


def assert_clean(table):
    pd.testing.assert_frame_equal(table, CLEAN, check_freq=False, check_names=False)


def format_load(formatter, **options):
    return CLEAN.assign(load=CLEAN["load"].map(formatter)).to_csv(**options)


def format_european(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


FILES = {
    "plain": CSV,
    "tabs": CLEAN.to_csv(sep="\t"),
    "bars": CLEAN.to_csv(sep="|"),
    "decimal commas": CLEAN.to_csv(sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(decimal=","),
    "thousands": format_load("{:,.2f}".format),
    "european thousands": format_load(format_european, sep=";", decimal=","),
    "spaced thousands": format_load(lambda load: format_european(load).replace(".", "\u202f"), sep=";", decimal=","),
    "accounting": format_load(lambda load: f"${load:,.2f}" if load > 0 else f"(${-load:,.2f})"),
    "minus sign": format_load(lambda load: str(load).replace("-", "−")),
    "byte-order mark": CSV.encode("utf-8-sig"),
    **{module.__name__: module.compress(CSV.encode()) for module in (gzip, bz2, lzma)},
    **{f"missing as {text}": CLEAN.to_csv(na_rep=text) for text in ("NA", "null", "-", "None", "#DIV/0!", "?", " ")},
    "windows lines": CSV.replace("\n", "\r\n"),
    "old mac lines": CSV.replace("\n", "\r"),
    "titles": "Load report, north\n\nExported,2024-02-01\nUnit,MW\n" + CSV,
    "padded titles": "Load report,,,,\n,,,,\n" + CSV,
    "separator line": "sep=;\n" + CLEAN.to_csv(sep=";"),
    "units": f"{HEADER}\n(local),(MW),(°C),(-),(-)\n{BODY}",
    "empty rows": CSV.replace("False\n", "False\n\n,,,,\n  \n"),
    "empty columns": CSV.replace("\n", ",,\n"),
    "trailing separator": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "spaces": CSV.replace(",", " , "),
    "footer": CSV + "Total,38613.75,,,\n\nExported on 2024-02-01\n30 rows\n",
    "joined exports": CLEAN[:10].to_csv() + CLEAN[10:].to_csv(),
    "row counter": CLEAN.reset_index().to_csv(),
    "nameless time": CLEAN.rename_axis(None).to_csv(),
    "newest first": CLEAN[::-1].to_csv(),
    "shuffled": CLEAN.sample(frac=1, random_state=0).to_csv(),
}


@pytest.mark.parametrize("name", FILES)
def test_file_variants_equal_the_clean_table(read, name):
    assert_clean(read(FILES[name]))


def test_archives_parquet_and_workbooks(tmp_path):
    with zipfile.ZipFile(tmp_path / "table.zip", "w") as archive:
        for name, text in {"export/table.csv": CSV, "__MACOSX/._table.csv": "x", "README.txt": "x"}.items():
            archive.writestr(name, text)
    CLEAN.to_parquet(tmp_path / "indexed.parquet")
    CLEAN.assign(load=CLEAN["load"].map(Decimal)).reset_index().to_parquet(tmp_path / "flat.parquet")
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        CLEAN[:2].to_excel(book, sheet_name="summary")
        CLEAN.to_excel(book, sheet_name="data", startrow=2, startcol=1)
    for path in tmp_path.iterdir():
        assert_clean(read_table(path))
    assert len(read_table(tmp_path / "book.xlsx", sheet="summary")) == 2
    assert read_table(tmp_path / "flat.parquet", missing=["-500"])["load"].isna().sum() == 1
    with pytest.raises(InputError, match="Did you mean 'summary'"):
        read_table(tmp_path / "book.xlsx", sheet="sumary")


FORMATS = [
    *("%Y-%m-%dT%H:%M", "%Y/%m/%d %H:%M", "%Y.%m.%d %H:%M", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%dT%H%M%S", "%Y-%m-%d %H"),
    *("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%y %H:%M:%S", "%d-%b-%Y %H:%M", "%A, %B %d, %Y %I %p"),
]
TIME_LAYOUTS = {
    **{
        form: {"when": TIMES.strftime(form)} if "%m%d" not in form else {"date": TIMES.strftime(form)}
        for form in FORMATS
    },
    "epoch seconds": {"timestamp": TIMES.as_unit("s").asi8},
    "epoch milliseconds": {"unix_time": TIMES.as_unit("ms").asi8},
    "spreadsheet days": {"Date": (TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)},
    "date and hour": {"Date": TIMES.date, "Hour": TIMES.hour},
    "date and clock": {"Day": TIMES.strftime("%d/%m/%Y"), "Time": TIMES.strftime("%H:%M")},
    "date and hhmm": {"date": TIMES.strftime("%Y%m%d"), "time": TIMES.strftime("%H%M")},
    "hours to 24": {"date": (TIMES - pd.Timedelta(hours=1)).date, "HE": (TIMES.hour - 1) % 24 + 1},
    "four columns": {"HOUR": TIMES.hour, "DAY": TIMES.day, "MONTH": TIMES.month, "YEAR": TIMES.year},
    "month in letters": {"year": TIMES.year, "month": TIMES.month_name(), "day": TIMES.day, "hour": TIMES.hour},
}


@pytest.mark.parametrize("name", TIME_LAYOUTS)
def test_time_column_layouts(read, name):
    frame = CLEAN.reset_index(drop=True).assign(**TIME_LAYOUTS[name])
    before = frame.copy()
    assert_clean(read(frame.to_csv(index=False)))
    assert_clean(set_time_index(frame))
    pd.testing.assert_frame_equal(frame, before)
    assert not frame.attrs


@pytest.mark.parametrize("spelling", ["2024-04", "Apr 2024", "Apr-24", "2024M04", "2024-Q2", "04/2024", "202404"])
def test_months_and_quarters(read, spelling):
    assert read(f"date,y\n{spelling},1\n").index[0] == pd.Timestamp("2024-04-01")


def test_frames_with_other_indexes():
    assert set_time_index(CLEAN) is CLEAN and set_time_index(CLEAN, "time") is CLEAN
    assert_clean(set_time_index(CLEAN.to_period()))
    assert_clean(set_time_index(CLEAN.set_axis(TIMES.astype(str))))
    assert_clean(set_time_index(CLEAN.reset_index().set_index(["time", "load"])))
    assert_clean(set_time_index(CLEAN.reset_index(names="at").set_axis([7] * 30), " AT"))


def test_a_measurement_is_not_taken_for_the_time(read):
    assert list(read("date,hour,y\n2024-01-01,14,1\n2024-01-02,17,2\n")) == ["hour", "y"]
    assert list(read("year,month,travel_time\n2024,1,1990\n2024,2,2010\n")) == ["travel_time"]


@given(
    st.lists(st.dates(pd.Timestamp("1900").date(), pd.Timestamp("2100").date()), min_size=1, max_size=4), st.booleans()
)
def test_day_and_month_are_never_swapped(dates, dayfirst):
    column = pd.Series([f"{date:%d/%m/%Y}" if dayfirst else f"{date:%m/%d/%Y}" for date in dates])
    assert list(parse_timestamps(column, [], dayfirst).date) == dates
    try:
        assert list(parse_timestamps(column, []).date) == dates
    except InputError as error:
        assert "dayfirst=" in str(error) and all(date.day <= 12 for date in dates)


@pytest.mark.parametrize("start", ["2024-03-30 20:00", "2024-10-26 20:00"])
def test_daylight_saving_transitions(read, start):
    zone = "Europe/Berlin"
    true = pd.DataFrame({"y": range(12)}, pd.date_range(start, periods=12, freq="h", tz=zone, name="time"))
    naive = true.tz_localize(None)
    epoch = true.set_axis(pd.Index(true.index.as_unit("s").asi8, name="time"))
    texts = [frame.to_csv() for frame in (true, naive, naive[::-1], epoch, true.tz_convert("UTC"))]
    for text in [*texts, true.to_csv(date_format="%d.%m.%Y %H:%M %Z")]:
        assert read(text, tz=zone).equals(true)
    assert read(true.to_csv()).equals(true.tz_convert("UTC"))
    shops = read(pd.concat([naive.assign(shop="a"), naive.assign(shop="b")]).to_csv(), tz=zone)
    assert all(rows[["y"]].equals(true) for _, rows in shops.groupby("shop"))


def test_duplicate_timestamps_keep_their_order(read):
    table = read("date,y\n2024-01-02,3\n2024-01-01,1\n2024-01-03,4\n2024-01-01,2\n")
    assert list(table["y"]) == [1, 2, 3, 4] and table.attrs["notes"] == ["The rows were sorted by time."]
    assert read(CSV).attrs["notes"] == []


def test_other_columns_or_an_argument_determine_the_decimal_mark(read):
    assert list(read("date;y;x\n2024-01-01;1.234;0,5\n")["y"]) == [1234]
    assert list(read("date;y;x\n2024-01-01;1.234;0.5\n")["y"]) == [1.234]
    assert list(read('date,y\n2024-01-01,"1,234"\n')["y"]) == [1234]
    for decimal, value in {".": 1.234, ",": 1234}.items():
        assert list(read("date;y\n2024-01-01;1.234\n", decimal=decimal)["y"]) == [value]


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_workbooks_numbers_do_not_depend_on_its_text(tmp_path, decimal):
    pd.DataFrame({"typed": ["0,5", "1,5"], "stored": [1.234, 2.345]}, TIMES[:2]).to_excel(tmp_path / "book.xlsx")
    table = read_table(tmp_path / "book.xlsx", decimal=decimal)
    assert table.to_dict("list") == {"typed": [0.5, 1.5], "stored": [1.234, 2.345]}


def test_arguments_for_unusual_files(read):
    table = read(
        "when,id,y\n32|2024,007,offline\n33|2024,NA,2\n", "when", time_format="%j|%Y", text="id", missing="offline"
    )
    assert list(table.index.day) == [1, 2] and list(table["id"]) == ["007", "NA"] and table["y"].sum() == 2
    assert read(BODY).shape == read(BODY, header=0).shape == CLEAN.shape
    assert list(read("date,0,1\n2024-01-01,5,6\n2024-01-02,5,6\n")) == ["0", "1"]
    assert list(read(",0,1\n2024-01-01,5,6\n2024-01-02,5,6\n")) == ["0", "1"]
    assert list(read("date,y,tags\n2024-01-01,5,a;b\n2024-01-02,5,a;c\n")) == ["y", "tags"]
    assert list(read("date,y,y\n2024-01-01,5,6\n")) == ["y", "y (3)"]
    assert "line 3" in read("date,x,y\n2024-01-01,5,6\n2024-01-02,6\n").attrs["notes"][0]


def test_text_in_the_first_data_row_does_not_make_it_the_header(read):
    assert read(CSV.replace("-500.0", "offline"), missing=["offline"])["load"].isna().tolist() == [True] + [False] * 29


LATE = "date;y\n" + "2024-01-01;5\n" * 300 + "2024-01-02;1.234\n"
INVALID_FILES = [
    ("date,y\n01/02/2024,1\n02/02/2024,2\n", {}, r"line 2: '01/02/2024'.*dayfirst=True"),
    ("date,y\n13/02/2024,1\n02/14/2024,2\n", {}, "line 3.*day first"),
    ("date,y\n13/02/2024,1\n", {"dayfirst": False}, "month first"),
    ("date,y\n24-01-30,1\n24-01-31,2\n", {}, "unclear year"),
    ("date,y\n2024-12-01,1\n13/01/2024,2\n", {}, "swapped by a spreadsheet"),
    ("date,y\n2024-12-01,1\n2024-13-01,2\n", {}, "line 3: '2024-13-01'"),
    ("date,y\n2024-02-28,1\n2024-02-30,2\n", {}, "line 3: '2024-02-30'"),
    ("date,y\n2024-01-01,1\n,2\n2024-01-03,3\n", {}, "line 3.*gives no time"),
    ("date,y\n2024-01-01,1\ntoday,2\n2024-01-03,3\n", {}, "line 3: 'today'"),
    ("date,y\n2024-01-01 10:00 CST,1\n", {}, "tz="),
    ("date,y\n2024-01-01 10:00+01:00,1\n2024-01-01 11:00,1\n", {}, "line 3.*no offset"),
    ("date,y\n2024-03-31 02:30,1\n", {"tz": "Europe/Paris"}, "skip 2024-03-31 02:30"),
    ("date,hour,y\n2024-01-01,1,1\n2024-01-01,25,1\n", {}, "line 3: '25'"),
    ("year,month,day,y\n2024,2,28,1\n2024,2,30,1\n", {}, "line 3: '2024-2-30'"),
    ("sent,paid,y\n2024-01-01,2024-03-01,1\n2024-01-02,2024-02-01,1\n", {}, "Several columns.*time="),
    ("a,b\n1,2\n3,4\n", {}, "time="),
    ("time,b\n1,2\n2,4\n", {}, "not a date"),
    (CSV, {"time": "tiem"}, "Did you mean 'time'"),
    (CSV, {"tz": "Paris"}, "not a time zone"),
    (CSV, {"sep": "ab"}, "one character"),
    (CSV, {"header": 99}, "header=99"),
    (CSV, {"encoding": "ascii"}, "encoding='ascii'"),
    (CSV, {"text": ["skye"]}, "Did you mean 'sky'"),
    (LATE, {}, r"line 302: '1.234'.*decimal="),
    ("date;y\n2024-01-01;1.5\n2024-01-02;2,5\n", {}, "line 3.*decimal="),
    (CSV.replace("116.25", "offline"), {}, "'load', line 7: 'offline'.*missing="),
    (CSV.replace("1102.25", "1,102.25"), {}, "Line 15 has more cells"),
    (LATE + "2024-01-03;1;2\n", {}, "Line 303"),
    ("date,y\n2024-01-01,$5\n2024-01-02,€5\n", {}, "line 3.*one unit"),
    ("date,y\n2024-01-01,5%\n2024-01-02,0.05\n", {}, "line 3.*no % sign"),
    ("date,y\nJan 30,1\nJan 31,1\nFeb 01,1\nFeb 02,1\nFeb 03,1\n", {}, "day without its year"),
    ("date,y\n2024-Q4,1\n2024-Q5,1\n", {}, "line 3: '2024-Q5'"),
    ("date,y\n2024-Q4,1\n2025-W01,1\n", {}, "line 3.*Use one unit"),
    ("date,y\n2024-01-30,1\n2024-01,1\n", {}, "line 3.*has no day"),
    ('date,y,z\n2024-01-30,1,"a\n2024-01-31,1,b\n2024-02-01,1,b\n', {}, "cannot be read"),
    (CSV, {"series": ["sky", "shop"]}, "series= names 'shop'"),
    ("", {}, "empty"),
    (HEADER, {}, "no rows"),
    (gzip.compress(CSV.encode())[:-20], {}, "cannot be read"),
    (b"PAR1 and no more", {}, "cannot be read"),
    (b"PK\x03\x04 and no more", {}, "cannot be read"),
    (b"\xd0\xcf\x11\xe0", {}, "Save it as .xlsx"),
    (CSV.replace("116.25", "11\0\0"), {}, "null characters"),
]


@pytest.mark.parametrize(("content", "options", "message"), INVALID_FILES, ids=[case[2] for case in INVALID_FILES])
def test_errors_name_the_file_and_the_cause(read, content, options, message):
    with pytest.raises(InputError, match=message) as caught:
        read(content, **options)
    assert "table.csv" in str(caught.value) and "\n" not in str(caught.value)


def test_a_misspelled_file_gets_a_suggestion(read, tmp_path):
    read(CSV)
    with pytest.raises(InputError, match=r"Did you mean 'table\.csv'"):
        read_table(tmp_path / "tabel.csv")


@pytest.mark.parametrize(("limit", "size"), {"BYTES": 1000, "ROWS": 20, "COLUMNS": 4, "CELLS": 100}.items())
def test_limits_hold_for_every_format(tmp_path, monkeypatch, limit, size):
    CLEAN.to_csv(tmp_path / "table.csv.gz")
    CLEAN.to_parquet(tmp_path / "table.parquet")
    CLEAN.to_excel(tmp_path / "table.xlsx")
    monkeypatch.setattr(reader, f"MAX_{limit}", size)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"more than {size:,} {limit.lower()}"):
            read_table(path)


@given(st.integers(0, len(CSV)), st.integers(0, 40), st.text(',;"\n\r-/:. 019Ta', max_size=5))
def test_a_damaged_file_is_read_or_rejected(tmp_path_factory, start, length, insert):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes((CSV[:start] + insert + CSV[start + length :]).encode())
    try:
        table = read_table(path)
    except InputError as error:
        assert "damaged.csv" in str(error)
    else:
        assert table.index.is_monotonic_increasing and len(table) >= 27


def test_empty_last_cells_of_a_workbook_are_missing_values(tmp_path):
    table = pd.DataFrame({"time": pd.date_range("2024", periods=4), "y": 1.5, "x": [1, 2, None, None]})
    table.to_excel(path := tmp_path / "table.xlsx", index=False)
    assert (read := read_table(path)).attrs["notes"] == [] and read.x.isna().tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("shift_jis", "売上"), ("gb18030", "销量"), ("cp1253", "Πωλήσεις"), ("cp1252", "Größe"), ("utf-16", "Größe")],
)
def test_encodings_other_than_utf8_must_be_named(read, encoding, name):
    content = f"date,{name}\n2024-01-01,1\n".encode(encoding)
    assert list(read(content, encoding=encoding)) == [name]
    with pytest.raises(InputError, match=r"encoding=.*cp1252"):
        read(content)


MONTHS = pd.date_range("1962-04-01", periods=168, freq="MS")
QUARTERS = pd.date_range("1995-07-01", periods=40, freq="QS")
HALVES = pd.date_range("1995-01-01", periods=20, freq="6MS")
WEEKS = pd.date_range("2019-01-07", periods=160, freq="W-MON")
YEARS = pd.date_range("2000", periods=12, freq="YS")
DAYS = pd.date_range("1968-12-01", periods=60)
SIMPLE_WEEKS = pd.DatetimeIndex([f"{year}-01-01" for year in (2021, 2022)]).repeat(53) + pd.to_timedelta(
    np.tile(7 * np.arange(53), 2), unit="D"
)
PERIOD_FORMATS = [
    *((MONTHS, {"Month": form}) for form in ("%b-%y", "%b %y", "%b'%y", "%b%y", "%B %Y", "%Y %b", "%y-%b", "%YM%m")),
    *((MONTHS, {"Month": form}) for form in ("%Y%m", "%Y.%m", "%m/%Y", "%m.%Y", "%Y年%m月", "%Y/{month}")),
    *((MONTHS, {"Year": "%Y", "Month": form}) for form in ("%m", "%b", "%B", "M%m")),
    (MONTHS, {"Month": "%b", "Quarter": "{q}", "Year": "%y"}),
    (MONTHS, {"Year": "%Y", "Period": "M%m"}),
    (MONTHS, {"Fiscal year": "{fiscal}-{fiscal_end}", "Month": "%b"}),
    (MONTHS, {"FY": "FY{fiscal_end}", "Month": "%b"}),
    *((QUARTERS, {"when": form}) for form in ("%YQ{q}", "Q{q} %Y", "Q{q}-%y", "{q}Q%y", "%Y Qtr {q}", "FY%y Q{q}")),
    *((QUARTERS, {"Quarter": form}) for form in ("%Y{q}", "%Y.{q}", "%Y-{q}", "Quarter {q}, %Y", "Q{q}%Y", "%Y-0{q}")),
    *((QUARTERS, {"Year": "%Y", name: form}) for name in ("Quarter", "Qtr", "Period") for form in ("{q}", "Q{q}")),
    (QUARTERS, {"Year": "%Y", "Part": "Qtr{q}"}),
    (HALVES, {"when": "%Y H{h}"}),
    (HALVES, {"Year": "%Y", "Half": "{h}"}),
    *(
        (WEEKS, {"when": form})
        for form in ("%G-W%V", "%GW%V", "W%V %G", "Week %V, %G", "KW %V/%G", "%G-%V", "%G-W%V-1")
    ),
    *((WEEKS, {name: "%G%V"}) for name in ("week", "YearWeek", "date")),
    *((WEEKS, {"Year": "%G", name: form}) for name in ("Week", "week_number", "WK") for form in ("%V", "W%V")),
    (SIMPLE_WEEKS, {"Year": "%Y", "Week": "{simple_week}"}),
    *((YEARS, {name: "%Y-{next:02}"}) for name in ("Year", "date", "Season")),
    *((YEARS, {"Year": form}) for form in ("%Y", "%Y/{next:02}", "%Y-20{next:02}", "FY%Y", "FY%y", "FY %y/{next:02}")),
    *((DAYS, {"date": form}) for form in ("%d/%m/%y", "%m/%d/%y", "%d-%b-%y", "%d%b%y", "%Y年%m月%d日")),
    (DAYS, {"Year": "%y", "Month": "%m", "Day": "%d"}),
]


def format_period(start, form):
    fiscal = start.year - (start.month < 4)
    fields = {"q": start.quarter, "h": (start.month + 5) // 6, "month": start.month, "next": (start.year + 1) % 100}
    fields |= {"fiscal": fiscal, "fiscal_end": (fiscal + 1) % 100, "simple_week": (start.day_of_year + 6) // 7}
    return start.strftime(form.format(**fields))


@pytest.mark.parametrize(("expected", "forms"), PERIOD_FORMATS, ids=[str(forms) for _, forms in PERIOD_FORMATS])
def test_periods_in_files_and_frames(read, expected, forms):
    frame = pd.DataFrame({name: [format_period(start, form) for start in expected] for name, form in forms.items()})
    frame["y"] = 1.5
    assert read(frame.to_csv(index=False)).index.equals(expected)
    assert set_time_index(frame[::-1], list(forms)).index.equals(expected[::-1])
    integers = {name: int for name in forms if frame[name].str.isdigit().all()}
    assert set_time_index(frame.astype(integers)).index.equals(expected)


def test_time_of_day_intervals_are_not_utc_offsets(read):
    intervals = [f"{hour:02}:00-{hour + 1:02}:00" for hour in TIMES.hour]
    assert read(pd.DataFrame({"date": TIMES.date, "time": intervals, "y": 1}).to_csv(index=False)).index.equals(TIMES)


@pytest.mark.parametrize(
    ("name", "identifiers", "options"),
    [
        ("unique_id", ["1", "2", "NA"], {}),
        ("Store", ["1", "2", "3"], {"series": "store"}),
        ("store", ["007", "7", "12"], {}),
        ("store", ["1.1", "1.10", "2.5"], {}),
        ("store", [f"{number // 20}.{number % 20 + 1}" for number in range(200)], {}),
        ("store", [str(number) for number in range(1000, 1300)] + ["0999"], {}),
        ("store", ["12345678901234567890", "12345678901234567891"], {}),
        ("country", ["NA", "ZA", "BW"], {}),
    ],
)
def test_identifiers_keep_their_spelling(read, tmp_path, name, identifiers, options):
    frame = pd.DataFrame({name: identifiers * 12, "y": 1.5}, TIMES[:12].repeat(len(identifiers)))
    frame.to_excel(tmp_path / "table.xlsx")
    for table in (read(frame.to_csv(), **options), read_table(tmp_path / "table.xlsx", **options)):
        assert list(table[name]) == identifiers * 12


def test_measurements_with_mixed_formats_and_real_999s_stay_numbers(read):
    values = [f"{number / 10:.{digits}f}" for digits in (1, 2) for number in range(100)] + ["999"] * 9 + ["5", "NA"]
    frame = pd.DataFrame({"y": values}, pd.date_range("2024", periods=len(values)))
    np.testing.assert_array_equal(read(frame.to_csv()).y, pd.to_numeric(values, errors="coerce"))


@given(st.integers(0, 2**32), st.sampled_from([(",", "."), (";", ","), ("\t", ".")]))
def test_long_numeric_columns_round_trip(tmp_path_factory, seed, marks):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": generator.normal(0, 1e3, 700), "n": generator.integers(-999, 9999, 700)})
    frame = frame.assign(sparse=frame.x.mask(frame.x > 0), late=frame.n.astype(object).mask(frame.index == 698, 0.5))
    frame.index = pd.date_range("2024", periods=700, name="time")
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    path.write_text(frame.to_csv(sep=marks[0], na_rep="NA").replace(".", marks[1]))
    pd.testing.assert_frame_equal(read_table(path), frame.astype({"late": float}), check_freq=False, check_exact=True)


@pytest.mark.parametrize("footer", ["", "Total;;1;2;;\n"], ids=["typed", "read again as strings"])
def test_a_large_file_is_read_like_a_small_one(read, monkeypatch, footer):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"store": np.repeat(["7", "007", "NA"], 400), "x": generator.normal(size=1200).round(6)})
    frame = frame.assign(n=generator.integers(1, 10**6, 1200), sky=["", "rain"] * 600, sparse=frame.x.mask(frame.x > 1))
    frame.index = pd.DatetimeIndex(np.tile(pd.date_range("2024", periods=400), 3), name="time")
    content = "Sales\n\n" + frame.to_csv(sep=";", decimal=",") + footer
    expected = read(content)
    monkeypatch.setattr(reader, "HEAD_BYTES", 10_000)
    actual = read(content)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    assert actual.attrs == expected.attrs and set(actual.store) == {"7", "007", "NA"}


@pytest.mark.parametrize("late", ["07", '"007"', "0x1F", "1.5", "NA"])
@pytest.mark.parametrize(("names", "date_format"), [(["store", "time"], "%F"), (["time", "store"], "%m/%d/%Y %R")])
def test_a_late_cell_decides_the_type_of_a_large_files_column(read, monkeypatch, names, late, date_format):
    times = pd.date_range("2024", periods=40).strftime(date_format)
    frame = pd.DataFrame([{"time": time, "store": store} for store in ["7", "8", "9", late] for time in times])
    content = frame[names].assign(price="1.50").to_csv(index=False, quotechar="'")
    expected = read(content)
    monkeypatch.setattr(reader, "HEAD_BYTES", len(content) // 2)
    pd.testing.assert_frame_equal(read(content), expected, check_exact=True)


def test_a_large_file_keeps_the_spelling_of_dotted_periods_and_wide_keys(read, monkeypatch):
    monkeypatch.setattr(reader, "HEAD_BYTES", 1500)
    months = pd.date_range("1962", periods=200, freq="MS")
    assert read(pd.DataFrame({"Month": months.strftime("%Y.%m"), "y": 1}).to_csv(index=False)).index.equals(months)
    codes = [f"{number}.10" for number in range(1, 200)]
    wide = pd.DataFrame({"code": codes, "Q1 2024": 5, "Q2 2024": 6, "Q3 2024": 7})
    assert list(read(wide.to_csv(index=False))["code"].unique()) == codes


def write_workbook(path, rows, number_formats=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for column, number_format in dict(number_formats).items():
        for cell in workbook.active[column][1:]:
            cell.number_format = number_format
    workbook.save(path)
    return path


@pytest.mark.parametrize("number_format", ["h:mm", "[h]:mm", "h:mm:ss AM/PM", "General"])
def test_hour_24_in_a_workbook_ends_its_day(tmp_path, number_format):
    rows = [[datetime.date(2024, 1, 1 + row // 48), (row % 48 + 1) / 48, row] for row in range(96)]
    path = write_workbook(tmp_path / "table.xlsx", [["Date", "Time", "y"], *rows], {"B": number_format})
    assert read_table(path).index.equals(pd.date_range("2024-01-01 00:30", periods=96, freq="30min"))


def test_workbook_cells_keep_their_types(tmp_path):
    rows = [[TIMES[0], 1.234, 7, True], [TIMES[1], "2,5", 12, False], [TIMES[2], "-", 7, True], ["Total", 3.734]]
    table = read_table(write_workbook(tmp_path / "table.xlsx", [["time", "y", "code", "open"], *rows], {"C": "000"}))
    expected = pd.DataFrame({"y": [1.234, 2.5, None], "code": ["007", "012", "007"], "open": [True, False, True]})
    pd.testing.assert_frame_equal(table, expected.set_axis(TIMES[:3]), check_freq=False)


def test_a_formula_needs_a_cached_value(tmp_path):
    path = write_workbook(tmp_path / "table.xlsx", [["time", "y"], [TIMES[0], 2], [TIMES[1], "=B2*2"]])
    with pytest.raises(InputError, match=r"B3 .* formula with no cached value"):
        read_table(path)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "cached.xlsx", "w") as cached:
        for name in source.namelist():
            cached.writestr(name, re.sub(rb"</f>(<v ?/>|<v></v>)", b"</f><v>4</v>", source.read(name)))
    assert list(read_table(tmp_path / "cached.xlsx").y) == [2, 4]


def test_a_parquet_directory_is_one_table(tmp_path):
    frame = pd.concat(CLEAN.assign(store=store, size=size) for store, size in {"007": 5, "7": 20}.items())
    frame.to_parquet(tmp_path / "table", partition_cols=["store", "size"])
    (tmp_path / "table" / "_SUCCESS").touch()
    table = read_table(tmp_path / "table")
    assert table.groupby("store")["size"].max().to_dict() == {"007": 5, "7": 20}
    assert_clean(table[table.store == "007"][CLEAN.columns])


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("expected", "labels"),
    [
        (MONTHS, MONTHS.strftime("%b-%y")),
        (MONTHS, MONTHS.strftime("%Y%m").astype(int)),
        (MONTHS, MONTHS),
        (DAYS, DAYS.strftime("%m/%d/%Y")),
        (QUARTERS, QUARTERS.to_period("Q").astype(str)),
        (WEEKS, WEEKS.strftime("%G-W%V")),
        (YEARS, YEARS.year),
    ],
)
def test_a_column_for_each_period(tmp_path, suffix, expected, labels):
    values = np.arange(3 * len(expected)).reshape(3, -1) + 0.5
    wide = pd.DataFrame(values, pd.Index([1, 2, 3], name="Store"), labels.astype(object))
    wide.loc["Total"] = wide.sum()
    wide["Total"] = wide.sum(axis=1)
    path = tmp_path / f"table.{suffix}"
    wide.to_csv(path) if suffix == "csv" else wide.to_excel(path, startrow=2)
    table = read_table(path)
    assert list(table) == ["Store", "value"] and set(table.Store) == {"1", "2", "3"}
    assert table[table.Store == "2"].value.to_dict() == dict(zip(expected, values[1], strict=True))


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("expected", "year", "period"),
    [
        (MONTHS, "%Y", "%b"),
        (MONTHS[9:], "%Y", "{month}"),
        (MONTHS, "{fiscal}/{fiscal_end}", "%B"),
        (QUARTERS, "%Y", "Q{q}"),
    ],
)
def test_a_row_for_each_year(tmp_path, suffix, expected, year, period):
    labels = [(format_period(start, year), format_period(start, period)) for start in expected]
    wide = pd.Series(np.arange(len(expected)) + 0.5, pd.MultiIndex.from_tuples(labels, names=["Year", None])).unstack()
    wide = wide[[label for row, label in labels if row == wide.index[1]]]
    wide["Annual"] = wide.sum(axis=1)
    path = tmp_path / f"table.{suffix}"
    wide.to_csv(path) if suffix == "csv" else wide.to_excel(path)
    assert read_table(path).to_dict() == {"value": dict(zip(expected, np.arange(len(expected)) + 0.5, strict=True))}


def test_numbered_columns_beside_a_date_are_not_periods(read):
    assert list(read("date,2001,2002,2003\n2024-01-01,5,6,7\n2024-01-02,5,6,7\n")) == ["2001", "2002", "2003"]


def test_a_column_for_each_year_and_a_row_for_each_month(read):
    table = read("Month,2022,2023,2024\n" + "".join(f"{month:%b},1,2,3\n" for month in MONTHS[9:21]))
    assert table.index.equals(pd.date_range("2022", periods=36, freq="MS")) and table.value["2023"].eq(2).all()


def test_names_that_resemble_time_parts_stay_values(read):
    assert list(read("year,month,day_of_week,day,y\n2024,1,3,17,1\n2024,1,4,18,1\n")) == ["day_of_week", "y"]
    assert list(read("year,month,kW\n" + "".join(f"2024,{month},{1990 + month}\n" for month in range(1, 13)))) == ["kW"]
