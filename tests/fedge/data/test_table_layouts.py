"""Logs as loggers, R and databases write them read like a clean CSV file."""

import gzip
import json
import logging
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from fedge.data import Source, csv_reader
from fedge.data.record_converter import RecordConverter
from fedge.errors import FedgeError
from fedge.settings import Data

ROWS = [(3.5, 12, 0.25), (4.75, 13, 1.125)]
NAMES = ("wind", "gust", "rain")
LAYOUTS = {
    "row names": ('"wind","gust","rain"\n"a",3.5,12,0.25\n"b",4.75,13,1.125\n', {}),
    "row names and spaces": ('"wind" "gust" "rain"\n"1" 3.5 12 0.25\n"2" 4.75 13 1.125\n', {}),
    "units": (
        "station 7\nat,wind,gust,rain\n,m/s,m/s,mm\n,avg,max,sum\nx,3.5,12,0.25\ny,4.75,13,1.125\n",
        {},
    ),
    "repeated units": (
        "wind,gust,rain\nm/s,m/s,mm\n3.5,12,0.25\nwind,gust,rain\nm/s,m/s,mm\n4.75,13,1.125\n",
        {},
    ),
    "no header": ("3.5,12,0.25\n4.75,13,1.125\n", {"columns": NAMES}),
    "no header, with a mark": ("\ufeff3,5;12;0,25\n4,75;13;1,125\n", {"columns": NAMES}),
    "no header, unused columns": ("a 3.5 12 0.25 9\nb 4.75 13 1.125 9\n", {"columns": ("", *NAMES, "")}),
    "a header despite columns": ("rain,wind,gust\n0.25,3.5,12\n1.125,4.75,13\n", {"columns": NAMES}),
    "other names": ("v1,v2,v3\n3.5,12,0.25\n4.75,13,1.125\n", {"columns": NAMES}),
    "spaces": ("  wind  gust rain\n  3.5 \t12   0.25 \n 4.75  13  1.125\n", {}),
    "commented header": ("# wind gust rain\n3.5 12 0.25\n4.75 13 1.125\n", {}),
    "row terminator": ("wind,gust,rain;\n3.5,12,0.25;\n4.75,13,1.125;\n", {}),
    "sentinel": ("wind;gust;rain\n3,5;12;0,25\n1;-999,0;0\n4,75;13;1,125\n", {"missing_values": (-999,)}),
    "text sentinel": ("wind,gust,rain\n3.5,12,0.25\n1,2,Err\n4.75,13,1.125\n", {"missing_values": ("ERR",)}),
    "joined rows": ("wind,gust,rain\n3.5,12,0.25\n3.6,14.1,11,0\n4.75,13,1.125\n", {}),
    "short row": ("wind,gust,rain\n3.5,12,0.25\n3.6,1\n4.75,13,1.125\n", {}),
    "padding": ("site,wind,gust,rain\nab\0\0,3.5,12,0.25\nabc\0,4.75,13,1.125\n", {}),
    "NULs": ("wind,gust,rain\n3.5,12,0.25\n3.6,1" + "\0" * 200_000 + "4.75,13,1.125\n\0\0\0", {}),
}
JSON_LINES = '{"wind": 3.5, "gust": 12, "rain": 0.25}\n\n{"wi\n{"rain": 1.125, "gust": "13", "wind": 4.75}'


def read_table(path, **settings):
    examples = Source(path, Data(**{"features": NAMES[:2], "label": NAMES[2]} | settings)).read()
    return [(*x, y) for x, y in zip(examples.x.tolist(), examples.y.tolist(), strict=True)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_reads_like_a_clean_file(tmp_path, name):
    text, settings = LAYOUTS[name]
    (tmp_path / "log.txt").write_text(text)
    assert read_table(tmp_path / "log.txt", **settings) == ROWS


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_found_in_a_file_that_grows_by_rows(tmp_path, name):
    text, settings = LAYOUTS[name]
    source = Source(tmp_path, Data(features=NAMES[:2], label=NAMES[2], **settings))
    for line in text.splitlines(keepends=True):
        with (tmp_path / "log.dat").open("a") as file:
            file.write(line)
        try:
            examples = source.read()
        except FedgeError:
            examples = None
    assert examples.y.tolist() == [0.25, 1.125]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("3.5,12,0.25\n4.75,13,1.125\n", "data.columns"),
        ("wind,gust,rain\n1,3.5,12,0.25\n2,4.75,13,1.125\n", "data.columns"),
        ("wind,gust,rain\n3.5,12,0.25\n-9999,-9999,-9999\n4.75,13,1.125\n", r"missing_values = \[-9999\]"),
    ],
)
def test_ambiguous_layout_names_the_key(tmp_path, text, key):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(FedgeError, match=key):
        read_table(tmp_path)


def test_invalid_first_row_with_a_class_is_not_a_unit_row(tmp_path):
    (tmp_path / "log.csv").write_text("a,y\nERR,cat\n1,cat\n")
    with pytest.raises(FedgeError, match="row 2, column 'a'"):
        Source(tmp_path, Data(label="y", classes=("cat",))).read()


def test_common_sentinel_can_be_a_real_value(tmp_path):
    (tmp_path / "log.csv").write_text("wind,gust,rain\n-200,1,0\n-200,1,0\n-150,1,0\n900,1,0\n")
    assert len(read_table(tmp_path)) == 4
    (tmp_path / "log.csv").write_text("wind,gust,rain\n-200,1,0\n-200,1,0\n1,1,0\n2,1,0\n")
    assert len(read_table(tmp_path, missing_values=())) == 4


def test_sentinels_in_arrays_are_missing_values():
    arrays = np.array([[1, -999.9], [2, 3], [4, 5]], np.float32), np.array([0, 1, -1])
    examples = Source(arrays, Data(missing_values=(-999.9, -1))).read()
    assert (examples.x.tolist(), examples.y.tolist()) == ([[2, 3]], [1])
    examples = Source(arrays, Data(missing_values=(-999.9, -1), missing="mean")).read()
    np.testing.assert_array_equal(examples.x, [[1, np.nan], [2, 3]])


@pytest.mark.parametrize("block_size", [1, 1 << 17])
def test_torn_rows_are_reported_and_no_window_spans_one(tmp_path, caplog, monkeypatch, block_size):
    monkeypatch.setattr(csv_reader, "BLOCK_SIZE", block_size)
    lines = [f"{index},0\n" for index in range(12)]
    lines[3] = "3,3,0\n"
    lines[8] = "\0\0" + lines[8]
    (tmp_path / "log.csv").write_text("a,y\n" + "".join(lines))
    with caplog.at_level(logging.WARNING):
        examples = Source(tmp_path, Data(label="y", window=3, stride=1)).read()
    assert examples.x[:, 0, 0].tolist() == [0, 4, 5, 8, 9]
    assert "skipped 2 of 13 rows as malformed. The first is row 5: it has 3 cells" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_late_accents_are_decoded_in_a_growing_file(tmp_path, encoding):
    text = "a,y\n" + "1,Bern\n" * 30_000 + "2,Zürich\n"
    content = text.encode(encoding)
    prefix_size = len("a,y\n1,Bern\n".encode(encoding))
    (tmp_path / "log.csv").write_bytes(content[:prefix_size])
    source = Source(tmp_path, Data(label="y", classes=("Bern", "Zürich")))
    assert len(source.read()) == 1
    (tmp_path / "log.csv").write_bytes(content)
    assert source.read().y.tolist() == [0] * 30_000 + [1]


def write_database(path, *table_names):
    connection = sqlite3.connect(path)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("CREATE TABLE settings (name, value)")
    for name in table_names:
        connection.execute(f"CREATE TABLE {name} (Wind, gust, rain)")
        connection.executemany(f"INSERT INTO {name} VALUES (?, ?, ?)", ROWS)
    connection.commit()
    return connection


def write_workbook(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Log")
    for row in [["Mast 2"], [], NAMES, ["m/s", "m/s", "mm"], *ROWS]:
        sheet.append(row)
    workbook.save(path)


WRITERS = {
    "log.jsonl": lambda path: path.write_text("\ufeff" + JSON_LINES),
    "log.ndjson.1.gz": lambda path: path.write_bytes(gzip.compress(JSON_LINES.encode())),
    "log.db": lambda path: write_database(path, "readings").close(),
    "log.xlsx": write_workbook,
    "log.parquet": lambda path: pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([dict(zip(NAMES, row, strict=True)) for row in ROWS]), path
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_formats_read_like_csv(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_table(tmp_path, decimal=",") == ROWS
    with pytest.raises(FedgeError, match=f"{name}.* has no column 'snow'"):
        read_table(tmp_path, label="snow")
    (tmp_path / name).write_bytes(b"not a table at all\n" * 50)
    with pytest.raises(FedgeError, match=name):
        read_table(tmp_path)


@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
def test_typed_cells_read_like_their_text(tmp_path, monkeypatch, missing):
    monkeypatch.setattr("fedge.data.file_listing.TIMESTAMP_RESOLUTION_SECONDS", 0)
    rng = random.Random(0)
    cells = [0.1, -7, 2**60 + 1, -999, 1e-9] * 5 + [True, None, "2.5", "NA", "x", 1e39, 10**400, [1]]
    path = tmp_path / "log.jsonl"

    def read_outcome(**settings):
        try:
            return repr(read_table(path, missing=missing, **settings))
        except FedgeError as error:
            return str(error)

    for _ in range(60):
        rows = [{name: rng.choice(cells) for name in NAMES} for _ in range(3)]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {"missing_values": rng.choice([(), (-999,), ("x",)])}
        with monkeypatch.context() as patch:
            patch.setattr(RecordConverter, "convert_typed_columns", lambda *_: None)
            expected = read_outcome(**settings)
        assert read_outcome(**settings) == expected, rows


@pytest.mark.parametrize("zone", [None, "UTC", "Europe/Berlin", "-03:30"])
@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
def test_arrow_columns_read_like_their_text(tmp_path, monkeypatch, zone, missing):
    times = [1_711_843_200_000_001 + index * 1_800_000_000 for index in range(4)]  # Daylight saving starts.
    columns = {
        "time": pyarrow.array([*times, None], pyarrow.timestamp("us", zone)),
        "day": pyarrow.array(range(19_000, 19_005), pyarrow.date32()),
        "single": pyarrow.array([0.1, None, 3, -999, 5], pyarrow.float32()),
        "integer": pyarrow.array([2**60 + 1, 2, None, 4, 5]),
        "flag": pyarrow.array([True, False, None, True, True]),
        "decimal": pyarrow.array(map(Decimal, ["1.5", "2", "3", "4", "5"])),
        "shop": pyarrow.array(["b", None, "a", "c", "a"]).dictionary_encode(),
        "label": pyarrow.array([1.0, 2.0, 2.0, 1.0, 1.0]),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "log.parquet")
    data_settings = Data(
        features=("day", "single", "integer", "flag", "decimal"),
        categories={"shop": ("a", "b")},
        dates=("day",),
        timestamp="time",
        calendar=("hour",),
        label="label",
        classes=(1, 2),
        missing=missing,
        missing_values=(-999,),
    )

    def read_outcome():
        try:
            examples = Source(tmp_path, data_settings).read()
        except FedgeError as error:
            return str(error)
        return examples.x.tobytes(), examples.y.tobytes()

    outcome = read_outcome()
    assert isinstance(outcome, str) == (missing == "error")
    monkeypatch.setattr(RecordConverter, "convert_typed_columns", lambda *_: None)
    assert read_outcome() == outcome


def write_parquet(directory, row_group_size=None, **columns):
    """Write `columns`, and the numeric columns `NAMES`. Return the file's path."""
    row_indices = range(len(next(iter(columns.values()))))
    table = pyarrow.table(dict.fromkeys(NAMES, row_indices) | columns)
    pyarrow.parquet.write_table(table, directory / "log.parquet", row_group_size)
    return directory / "log.parquet"


@pytest.mark.parametrize("year", [1950, 2024, 2050])
@pytest.mark.parametrize("unit", ["ms", "ns"])
def test_parquet_timestamp_has_the_local_hour_of_its_zone(tmp_path, year, unit):
    time = datetime(year, 7, 1, 6, tzinfo=ZoneInfo("America/New_York"))
    path = write_parquet(tmp_path, time=pyarrow.array([time], pyarrow.timestamp(unit, "America/New_York")))
    (row,) = read_table(path, timestamp="time", calendar=("hour",))
    assert row[2:4] == pytest.approx((1, 0), abs=1e-6)


def test_parquet_row_groups_do_not_limit_the_detection_of_the_date_order(tmp_path):
    days = [f"{day:02}/02/2024" for day in range(1, 29)]
    path = write_parquet(tmp_path, 7, day=pyarrow.array(days).dictionary_encode())
    assert [row[0] for row in read_table(path, timestamp="day")] == list(range(28))


def test_parquet_nanoseconds_are_read_without_pandas(tmp_path):
    path = write_parquet(tmp_path, time=pyarrow.array([1_711_843_200_123_456_789], pyarrow.timestamp("ns")))
    (tmp_path / "pandas.py").write_text("raise ImportError")
    script = (
        "from fedge.data import Source; from fedge.settings import Data\n"
        f"print(len(Source({str(path)!r}, Data(label='rain', timestamp='time')).read()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"1\n"


@pytest.mark.parametrize(
    ("days", "message"),
    [
        (pyarrow.array([3_500_000], pyarrow.date32()), "row 1, column 'day': '11552-"),
        (pyarrow.array([-7 * 10**13], pyarrow.timestamp("ms", "Europe/Berlin")), "row 1, column 'day'"),
        (pyarrow.array([b"\xff"]).view(pyarrow.string()), "cannot be decoded"),
        (pyarrow.array([-7 * 10**10]), "neither a date nor a Unix time"),
    ],
)
def test_parquet_cell_without_a_python_value_is_an_error(tmp_path, days, message):
    with pytest.raises(FedgeError, match=message):
        read_table(write_parquet(tmp_path, day=days), timestamp="day", timezone="UTC", calendar=("hour",))


def test_damaged_parquet_page_is_reported_as_corruption(tmp_path):
    path = write_parquet(tmp_path, wind=[1, 2])
    path.write_bytes(b"PAR1" + b"\xff" * 20 + path.read_bytes()[24:])
    with pytest.raises(FedgeError, match="cannot be decoded"):
        read_table(path)


def test_json_row_with_an_empty_key_is_not_torn(tmp_path):
    (tmp_path / "log.jsonl").write_text(JSON_LINES.replace("0.25}", '0.25, "": 7}'))
    assert read_table(tmp_path / "log.jsonl") == ROWS


def test_directory_is_read_in_one_format(tmp_path):
    for name in ("log.jsonl", "log.parquet"):
        WRITERS[name](tmp_path / name)
    assert read_table(tmp_path) == ROWS


def test_nested_json_values_are_named_by_their_path(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"air": {"wind": [3.5, 12]}, "wet": true}\n')
    assert read_table(tmp_path, features=("air.wind.0", "air.wind.1"), label="wet") == [(3.5, 12, 1)]


def test_database_is_read_while_it_is_written(tmp_path):
    with closing(write_database(tmp_path / "log.db", "today", "yesterday")) as connection:
        with pytest.raises(FedgeError, match=r"today, yesterday\. Choose one with data\.table"):
            read_table(tmp_path)
        source = Source(tmp_path, Data(label="rain", table="Today", missing="drop"))
        assert len(source.read()) == 2
        with connection:
            connection.execute("INSERT INTO today VALUES (NULL, NULL, NULL), (1, 2, 3)")
        assert source.read().y.tolist() == [0.25, 1.125, 3]


def test_sqlite_commit_is_read_if_the_writer_connects_after_the_first_read(tmp_path):
    path = tmp_path / "log.db"
    write_database(path, "readings").close()
    source = Source(path, Data(features=NAMES))
    assert len(source.read()) == len(ROWS)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("INSERT INTO readings VALUES (1, 2, 3)")
        connection.commit()
        assert len(source.read()) == len(ROWS) + 1
