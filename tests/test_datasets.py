import gzip
import hashlib
import subprocess
import sys
import threading
import time
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import numpy as np
import pandas as pd
import pytest

from conceptscale import InputError, datasets
from conceptscale.data.datasets import CATALOGUE, Download, find_local_file
from conceptscale.data.simulated import DRIVERS, IRRELEVANT, KNOWN, TARGET, simulate_air

STATION_CSV = b"No,year,month,day,hour,PM2.5,wd\n1,2020,1,1,0,NA,N\n2,2020,1,1,1,7,NA\n"


def make_zip(files):
    content = BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in files.items():
            archive.writestr(name, member)
    return content.getvalue()


class PublisherHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files[self.path[1:]]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) + self.server.missing_byte_count))
        self.end_headers()
        self.wfile.write(content)
        self.server.may_close.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    "A loopback HTTP server that replaces the publisher of every data set."
    server = ThreadingHTTPServer(("127.0.0.1", 0), PublisherHandler)
    server.files = {}
    server.requests = []
    server.missing_byte_count = 0
    server.cache = tmp_path / "cache"
    server.may_close = threading.Event()
    server.may_close.set()
    monkeypatch.setenv("CONCEPTSCALE_CACHE", str(server.cache))
    monkeypatch.setenv("CONCEPTSCALE_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish(name, *contents, **changes):
        downloads = []
        for download, content in zip(CATALOGUE[name].downloads, contents, strict=True):
            server.files[download.name] = content
            sha256 = download.sha256 and hashlib.sha256(content).hexdigest()
            downloads.append(Download(f"http://127.0.0.1:{server.server_port}/{download.name}", sha256))
        monkeypatch.setitem(CATALOGUE, name, replace(CATALOGUE[name], downloads=tuple(downloads), **changes))

    for name, dataset in CATALOGUE.items():
        publish(name, *[b""] * len(dataset.downloads))
    server.publish = publish
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.may_close.set()
    server.shutdown()
    server.server_close()


def test_a_download_to_a_full_disk_leaves_no_file(publisher, full_disk):
    publisher.publish("ETTh1", b"date,OT\n" + b"2020-01-01,1\n" * 20_000)
    with full_disk(), pytest.raises(InputError, match="could not be downloaded"):
        datasets.load("ETTh1")
    assert not list(publisher.cache.iterdir())
    assert len(datasets.load("ETTh1")) == 20_000


def test_a_killed_download_keeps_cached_files_and_leaves_no_partial_file(publisher):
    content = b"date,OT\n" + b"2020-01-01,1\n" * 20_000
    publisher.publish("ETTh1", content)
    datasets.load("ETTh1")
    publisher.publish("ETTh2", content)
    publisher.missing_byte_count = 100
    download = CATALOGUE["ETTh2"].downloads[0]
    publisher.may_close.clear()
    code = f"from conceptscale.data.datasets import Download; {download!r}.fetch()"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and sum(file.stat().st_size > 0 for file in publisher.cache.iterdir()) < 2:
            time.sleep(0.01)
        assert process.poll() is None  # it has written part of the file, and waits for the rest
        process.kill()
    assert (publisher.cache / "ETTh1.csv").read_bytes() == content
    assert find_local_file(download.name) is None
    publisher.missing_byte_count = 0
    publisher.may_close.set()
    assert len(datasets.load("ETTh2")) == 20_000


def test_a_nested_zip_is_downloaded_once(publisher, capsys):
    names = ["beijing/Dongsi", "beijing/Wanliu"]
    archive = make_zip({"inner.zip": make_zip({f"PRSA/{CATALOGUE[name].file}": STATION_CSV for name in names})})
    for name in names:
        publisher.publish(name, archive)
        table = datasets.load(name)
        assert list(table) == ["PM2.5", "wd"]
        assert table.isna().sum().tolist() == [1, 1]
    assert len(publisher.requests) == 1
    assert "100%" in capsys.readouterr().err


def test_the_data_directory_takes_precedence_over_the_cache(publisher, tmp_path):
    publisher.publish("epf/NP", b"date, Grid load forecast,OT\n2020/1/1 0:00,5,1\n")
    assert datasets.load("epf/np").to_dict("list") == {"Grid load forecast": [5], "OT": [1]}
    (tmp_path / "EPF_NP.csv.gz").write_bytes(gzip.compress(b"date,OT\n2020-01-01,2\n"))
    assert list(datasets.load("epf/NP")["OT"]) == [2]


@pytest.mark.parametrize("error_message", ["wrong checksum", "could not be downloaded"])
def test_a_failed_download_leaves_no_file(publisher, error_message):
    publisher.publish("ETTh1", b"date,OT\n2020-01-01,1\n")
    if error_message == "wrong checksum":
        publisher.files["ETTh1.csv"] += b"2020-01-02,1\n"
    else:
        publisher.missing_byte_count = 100
    with pytest.raises(InputError, match=error_message):
        datasets.load("ETTh1")
    assert not list(publisher.cache.iterdir())


def test_the_offline_error_names_the_url_and_the_cache_directory(publisher):
    publisher.shutdown()
    publisher.server_close()
    with pytest.raises(
        InputError, match=r"Save http.*air\+quality\+data\.zip in .*cache.*CONCEPTSCALE_DATA"
    ) as error_info:
        datasets.load("beijing/Dongsi")
    assert str(publisher.cache) in str(error_info.value)
    download = CATALOGUE["beijing/Dongsi"].downloads[0]
    file = CATALOGUE["beijing/Dongsi"].file
    (publisher.cache / download.name).write_bytes(make_zip({file: STATION_CSV}))
    assert len(datasets.load("beijing/Dongsi")) == 2


def test_a_member_is_verified_if_its_archive_has_no_checksum(publisher):
    hours = b"instant,dteday,yr,mnth,hr,casual,cnt\n1,2020-01-01,0,1,0,1,3\n2,2020-01-01,0,1,2,1,4\n"
    publisher.publish("bike", make_zip({"hour.csv": hours}))
    with pytest.raises(InputError, match="right checksum"):
        datasets.load("bike")
    publisher.publish("bike", make_zip({"hour.csv": hours}), sha256=hashlib.sha256(hours).hexdigest())
    table = datasets.load("bike")
    assert list(table) == ["casual", "cnt"]
    assert list(table.index.hour) == [0, 2]


def test_weather_is_joined_from_two_half_years(publisher):
    rows = {"a": "01.02.2020 00:10:00,1.5,-9999.0", "b": "01.07.2020 00:10:00,2.5,400.5"}
    texts = {half: f'"Date Time","PAR (µmol/m²/s)","CO2 (ppm)"\n{row}\n' for half, row in rows.items()}
    publisher.publish(
        "weather", *(make_zip({f"mpi_roof_2020{half}.csv": texts[half].encode("latin-1")}) for half in rows)
    )
    table = datasets.load("weather")
    assert table.to_dict("list") == {"PAR (µmol/m²/s)": [1.5, 2.5], "OT": [-9999, 400.5]}
    assert list(table.index.month) == [2, 7]


COLUMN_COUNTS = {"exchange": 8, "electricity": 321, "traffic": 862, "solar": 137}
COLUMN_COUNTS |= {"PEMS03": 358, "PEMS04": 307, "PEMS07": 883, "PEMS08": 170}


@pytest.mark.parametrize(("name", "column_count"), COLUMN_COUNTS.items())
def test_matrices_load_with_the_target_last(publisher, name, column_count):
    values = np.random.default_rng(0).integers(99, size=(5, column_count, 3)) / 4
    content = BytesIO()
    if name.startswith("PEMS"):
        np.savez(content, data=values)
    else:
        np.savetxt(content, values[..., 0], "%.6f", ",")
    publisher.publish(name, content.getvalue() if name.startswith("PEMS") else gzip.compress(content.getvalue()))
    for _ in range(2):
        table = datasets.load(name)
        np.testing.assert_array_equal(
            table, values[:, [0, 1, 2, 3, 4, 5, 7, 6] if column_count == 8 else slice(None), 0]
        )
    assert table.columns[-1] == datasets.describe(name).target
    assert len(publisher.requests) == 1


def test_lof_is_read_from_a_path(publisher, tmp_path):
    with pytest.raises(InputError, match="path="):
        datasets.load("lof")
    times = pd.date_range("2020-01-01", periods=8, freq="15min", name="date")
    pd.DataFrame(np.ones((8, 23)), times).to_csv(tmp_path / "PC.csv")
    table = datasets.load("lof", tmp_path / "PC.csv")
    assert table.shape == (8, 23)
    assert table.index.equals(times)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'beijing/Tiantan'"):
        datasets.load("beijing/tianten")


SHAPES = {"beijing/Dingling": (35064, 13), "beijing-pm25": (43824, 8), "bike": (17379, 12), "epf/PJM": (52416, 3)}
SHAPES |= {"ETTh2": (17420, 7), "weather": (52696, 21), "exchange": (7588, 8)}


@pytest.mark.parametrize(("name", "shape"), SHAPES.items())
def test_real_files_have_the_expected_shape_and_columns(real_data, name, shape):
    table = datasets.load(name)
    dataset = datasets.describe(name)
    assert table.shape == shape
    assert {dataset.target, *dataset.known} <= set(table.select_dtypes("number"))
    assert table.index.duplicated().sum() == (name == "weather")
    assert "\ufffd" not in "".join(table.columns)


def test_the_simulated_drivers_are_the_true_ones():
    air = simulate_air()
    correlations = air.select_dtypes("number").diff().corrwith(np.log(air[TARGET]).diff()).abs()
    assert correlations[IRRELEVANT] < 0.05 < correlations[["wind", "rain"]].min()
    assert set(KNOWN) - set(DRIVERS) == {IRRELEVANT}
    assert "simulated" in air.attrs["notes"][0]
