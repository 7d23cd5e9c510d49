"""CSV parsing, error locations, and incremental reading of files that grow."""

import os
import random

import numpy as np
import pytest

from fedge.data import Source, csv_reader, value_parser
from fedge.data.model_inputs import convert_to_model_inputs
from fedge.data.record_converter import RecordConverter
from fedge.errors import FedgeError
from fedge.model.plan import Plan
from fedge.settings import Data
from tests.helpers.live_fleet import DIGITS_PLAN

LOAN_SETTINGS = Data(
    features=("amount", "country", "age"),
    categories={"country": ("DE", "NA")},
    label="status",
    classes=("good", "bad"),
)
VALID_CSV = "amount,age,country,status\n1200.5,31,DE,good\n-0.25,45,FR,bad\n7,52,NA,good\n"
EXPECTED_X = [[1200.5, 1, 0, 0, 31], [-0.25, 0, 0, 1, 45], [7, 0, 1, 0, 52]]
LABEL_ONLY_SETTINGS = Data(label="y")


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "log.csv"


def write_and_read(path, text, data_settings=LABEL_ONLY_SETTINGS, **options):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Source(path, data_settings, **options).read()


def append_text(path, text):
    with path.open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        VALID_CSV.rstrip(),
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", " , "),
        VALID_CSV.replace("1200.5", '"1,200.5"').replace("-", "−"),
        VALID_CSV.upper(),
        VALID_CSV.lower(),
        VALID_CSV.replace("\n", "\n\n,,,\n"),
        VALID_CSV.replace("\n", ",,\n"),
        "Loans; status, 2024,,\nstatus,final\n\n" + VALID_CSV,
        VALID_CSV.replace("7,52", "amount,age,country,status\n7,52"),
        VALID_CSV.replace("\n", ',"a\nnote"\n').replace('status,"a\nnote"', "status,note"),
        VALID_CSV.replace("\n", ",café\n").encode("cp1252"),
        VALID_CSV.replace("FR", "Côte").encode("cp1252"),
        VALID_CSV.encode("utf-16"),
        ("\ufeff" + VALID_CSV.replace("\n", "\r\n")).encode("utf-16-be"),
    ],
)
def test_csv_dialects_give_the_same_examples(csv_path, text):
    examples = write_and_read(csv_path, text, LOAN_SETTINGS)
    assert examples.x.tolist() == EXPECTED_X
    assert examples.y.tolist() == [0, 1, 0]
    assert (examples.x.dtype, examples.y.dtype) == (np.float32, np.int64)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV.replace("45", "old"), r"log.csv, row 3, column 'age': 'old' is not a number"),
        ("Title\n\n" + VALID_CSV.replace("45", ""), r"row 5, column 'age': the value is empty"),
        (VALID_CSV.replace("45", "NaN"), r"row 3, column 'age': the value is empty or NaN"),
        (VALID_CSV.replace("45", "1e39"), r"row 3, column 'age'.*too large"),
        (VALID_CSV.replace("45", "4_5"), r"row 3, column 'age'.*not a number"),
        (VALID_CSV.replace("bad", "ugly"), r"row 3, column 'status': 'ugly' is not a class \(good, bad\)"),
        (VALID_CSV + "1,2,DE,ugly", r"row 5, column 'status': 'ugly' is not a class"),
        (VALID_CSV.replace(".", ","), r"row 2: it has 5 cells, but the header has 4.* 2 of 3 rows"),
        (VALID_CSV.replace("-0.25,", "").replace("7,", ""), r"row 3: it has 3 cells"),
        (VALID_CSV.replace("FR", '"FR'), r"row 3: a quote is never closed"),
        (VALID_CSV.replace("amount", "amounts"), r"no column 'amount'. Did you mean 'amounts'"),
        (VALID_CSV.replace("status", "status,age"), r"columns 2 and 5 are both 'age'"),
        (VALID_CSV.replace(",", ";").replace("-0.25", "0,25"), r"row 3, column 'amount'.*decimal mark"),
        (VALID_CSV.encode("utf-16-le"), r"not a text table"),
    ],
)
def test_errors_name_the_row_and_column(csv_path, text, message):
    with pytest.raises(FedgeError, match=message):
        write_and_read(csv_path, text, LOAN_SETTINGS)


@pytest.mark.parametrize(
    ("cell", "value_with_period", "value_with_comma"), [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)]
)
def test_ambiguous_decimal_mark_requires_a_setting_or_another_number(
    csv_path, cell, value_with_period, value_with_comma
):
    text = f"a;y\n{cell};0\n"
    with pytest.raises(FedgeError, match=r"row 2, column 'a'.*data\.decimal"):
        write_and_read(csv_path, text)
    assert write_and_read(csv_path, text, Data(label="y", decimal=".")).x.item() == pytest.approx(
        value_with_period
    )
    assert write_and_read(csv_path, text, Data(label="y", decimal=",")).x.item() == pytest.approx(
        value_with_comma
    )
    assert write_and_read(csv_path, text + "0,5;1\n").x[0, 0] == pytest.approx(value_with_comma)


def test_default_features_skip_an_index_and_put_categories_last(csv_path):
    data_settings = Data(label="y", categories={"zone": (1, 2)})
    examples = write_and_read(csv_path, ",Zone,b,y,a\n0,2.0,5,0.5,6\n1,9,7,1.5,8\n", data_settings)
    assert examples.columns == ("b", "a", "zone")
    assert examples.x.tolist() == [[5, 6, 0, 1, 0], [7, 8, 0, 0, 1]]
    assert examples.y.tolist() == [0.5, 1.5]


def test_header_is_detected_without_column_names(csv_path):
    examples = write_and_read(csv_path, "Pump 3, bearing, left\na;b\n1,5;2\n", Data())
    assert (examples.x.tolist(), examples.y) == ([[1.5, 2]], None)
    with pytest.raises(FedgeError, match="no header"):
        write_and_read(csv_path, "1,2\n3,4\n", Data())


def test_missing_values_are_dropped_or_kept_as_nan(csv_path):
    text = "a,b,y\n1,2,0\n,3,1\n4,N/A,0\n5,6,\n7\n8,9,1\n"
    assert write_and_read(csv_path, text, Data(label="y", missing="drop")).x.tolist() == [[1, 2], [8, 9]]
    examples = write_and_read(csv_path, text, Data(label="y", missing="mean"))
    np.testing.assert_array_equal(examples.x, [[1, 2], [np.nan, 3], [4, np.nan], [8, 9]])


@pytest.mark.parametrize("label", ["3", "-1", "0.5"])
def test_label_outside_the_class_range_is_rejected(csv_path, label):
    with pytest.raises(FedgeError, match=f"row 3, column 'y': the label {label} .* 0 to 2"):
        write_and_read(csv_path, f"a,y\n1,2\n1,{label}\n", class_count=3)


@pytest.mark.parametrize("text", ["", "\n", "a,", "a,y", "a,y\n"])
def test_file_without_rows_gives_no_examples(csv_path, text):
    examples = write_and_read(csv_path, text)
    assert len(examples.x) == len(examples.y) == 0


@pytest.mark.parametrize("block_size", [1, 1 << 17])
def test_file_appended_byte_by_byte_gives_only_valid_rows(csv_path, monkeypatch, block_size):
    monkeypatch.setattr("fedge.data.file_listing.TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr(csv_reader, "BLOCK_SIZE", block_size)
    data_settings = Data(features=("a",), label="y", classes=("früh", "spät"))
    text = 'note,y,a\r\n"x,y",früh,-1.5e2\r\nz,spät,22.25\r\n'
    source = Source(csv_path, data_settings)
    for byte in text.encode():
        append_text(csv_path, bytes([byte]))
        x = source.read().x.ravel().tolist()
        assert x == [-150, 22.25][: len(x)]
        assert len(Source(csv_path, data_settings).read()) >= len(x)
    assert source.read().y.tolist() == [0, 1]


def test_unterminated_row_is_read_once_the_file_stops_growing(csv_path):
    csv_path.write_text("a,y\n1,0\n")
    source = Source(csv_path, LABEL_ONLY_SETTINGS)
    source.read()
    append_text(csv_path, "2,1")
    assert [len(source.read()) for _ in range(3)] == [1, 2, 2]
    append_text(csv_path, "5\n")
    assert source.read().y.tolist() == [0, 15]


def test_only_new_lines_are_converted_and_edits_are_detected(csv_path, monkeypatch):
    csv_path.write_text("a,y\n1,0\n2,0\n")
    source = Source(csv_path, LABEL_ONLY_SETTINGS)
    assert source.read() is source.read()
    converted_lines = []
    convert_text = RecordConverter.convert_text

    def record_and_convert(self, text):
        converted_lines.extend(text.splitlines())
        return convert_text(self, text)

    monkeypatch.setattr(RecordConverter, "convert_text", record_and_convert)
    append_text(csv_path, "3,0\n")
    assert source.read().x.ravel().tolist() == [1, 2, 3]
    assert converted_lines == [b"3,0"]
    csv_path.write_text("a,y\n9,0\n2,0\n3,0\n4,0\n")
    assert source.read().x.ravel().tolist() == [9, 2, 3, 4]


def test_immediate_edit_of_the_same_size_is_detected(csv_path):
    source = Source(csv_path, LABEL_ONLY_SETTINGS)
    for digit in range(10):
        csv_path.write_text(f"a,y\n{digit},0\n")
        assert source.read().x.item() == digit


def test_error_repeats_until_the_file_is_corrected(csv_path):
    csv_path.write_text("a,y\n1,0\nx,0\n")
    source = Source(csv_path, LABEL_ONLY_SETTINGS)
    for _ in range(2):
        with pytest.raises(FedgeError, match="row 3"):
            source.read()
    csv_path.write_text("a,y\n1,0\n2,0\n")
    assert len(source.read()) == 2


@pytest.mark.parametrize("seed", range(30))
def test_windows_of_growing_logs_match_a_reference_loop(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("fedge.data.file_listing.TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr(csv_reader, "BLOCK_SIZE", rng.choice([1, 40, 1000]))
    window = rng.randint(1, 5)
    stride = rng.randint(1, 6)
    max_examples = rng.choice([None, 1, 4, 20])
    data_settings = Data(label="y", missing="drop", window=window, stride=stride, max_examples=max_examples)
    source = Source(tmp_path, data_settings)
    expected = []
    row_count = 0
    for day in (1, 2, 10):
        path = tmp_path / f"day{day}.csv"
        current_run = []
        path.write_text("a,b,y\n")
        for _ in range(4):
            for _ in range(rng.randint(0, 15)):
                row_count += 1
                current_run = [] if rng.random() < 0.1 else [*current_run, row_count]
                append_text(path, f"{row_count},{-row_count if current_run else ''},{row_count}\n")
                if len(current_run) >= window and (len(current_run) - window) % stride == 0:
                    expected.append(current_run[-window:])
            os.utime(path, (day, day))
            examples = source.read()
            newest = expected[-(max_examples or 10**6) :]
            assert examples.x.tolist() == [[rows, [-row for row in rows]] for rows in newest]
            assert examples.y.tolist() == [rows[-1] for rows in newest]


def test_files_with_different_columns_require_a_feature_list(tmp_path):
    (tmp_path / "one.csv").write_text("a,b,y\n1,2,0\n")
    (tmp_path / "two.CSV").write_text("y;B;A\n1;4;3\n")
    with pytest.raises(FedgeError, match=r"one.csv has the columns a, b, but .*two.CSV has B, A"):
        Source(tmp_path, LABEL_ONLY_SETTINGS).read()
    assert Source(tmp_path, Data(features=("a", "b"), label="y")).read().x.tolist() == [[1, 2], [3, 4]]


def test_input_size_error_explains_one_hot_slots(csv_path):
    with pytest.raises(FedgeError, match=r"one more for any other. Make the model take \[5\]"):
        convert_to_model_inputs(
            write_and_read(csv_path, VALID_CSV, LOAN_SETTINGS), Plan.load(DIGITS_PLAN)[0], LOAN_SETTINGS, None
        )


def test_parsed_numbers_equal_python_floats():
    rng = np.random.default_rng(0)
    values = rng.normal(size=2000) * 10.0 ** rng.integers(-30, 30, 2000)
    for number_format in ("{!r}", "{:.3f}", "{:.25E}", " {:.0f} ", "{:+g}"):
        column = [number_format.format(value) for value in values.tolist()]
        assert value_parser.parse_numbers(column, ".").tolist() == [float(cell) for cell in column]
    assert np.isnan(value_parser.parse_numbers([""], ".")).tolist() == [True]


def test_parsed_numbers_in_a_file_equal_python_floats(csv_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=5000) * 10.0 ** rng.integers(-17, 17, 5000)
    formats = ("{!r}", "{:.3f}", "{:.14f}", "{:.25E}", " {:.0f} ", "{:+g}", '"{:.5f}"')
    cells = [formats[index % len(formats)].format(value) for index, value in enumerate(values.tolist())]
    for mark in ".,":
        text = "\n".join(["a;b", *(f"{cell};0" for cell in cells), ""]).replace(".", mark)
        examples = write_and_read(csv_path, text, Data(standardize=True, decimal=mark))
        assert examples.x[:, 0].tolist() == [float(cell.strip('"')) for cell in cells]


def test_column_splitter_agrees_with_the_general_parser(csv_path, monkeypatch):
    """Random tables, some damaged, give the same examples or the same error without the Rust splitter."""
    monkeypatch.setattr("fedge.data.file_listing.TIMESTAMP_RESOLUTION_SECONDS", 0)
    rng = random.Random(0)
    odd_cells = [
        "",
        " ",
        "NA",
        "1e",
        "1e39",
        "-",
        ".",
        "+.5",
        "5.",
        "1,5",
        '"1,5"',
        "1 2",
        '"2"x',
        'x"',
        '""',
    ]
    odd_cells += ['"x""y"', ' "x"', '"x\ny"', "é", "-200", "true", "7;", "\t3", "\n", "\r", '"', "inf", "a"]

    def read_table(data_settings):
        try:
            examples = Source(csv_path, data_settings).read()
        except FedgeError as error:
            return str(error)
        return examples.x.tobytes(), examples.y.tobytes()

    example_count = 0
    for _ in range(200):
        delimiter, terminator = rng.choice(",;\t "), rng.choice(["\n", "\r\n", "\r"])
        rows = [["a", "b", "y"]] + [[str(rng.randint(-9, 9)), "x", "2.5"] for _ in range(5)]
        for _ in range(rng.randint(0, 2)):
            rng.choice(rows[1:])[rng.randrange(3)] = rng.choice(odd_cells)
        rows.insert(rng.randint(2, 6), rng.choice([rows[0], ["", "", ""], *rows[1:]]))
        csv_path.write_bytes("".join(delimiter.join(row) + terminator for row in rows).encode())
        data_settings = Data(
            categories={"b": ("x", 'x"y')},
            label="y",
            missing=rng.choice(["error", "mean"]),
            missing_values=rng.choice([(), (-200,), ("-200", "a")]),
            decimal=rng.choice([None, "."]),
        )
        result = read_table(data_settings)
        example_count += isinstance(result, tuple)
        with monkeypatch.context() as patch:
            patch.setattr(RecordConverter, "convert_text", lambda *_: None)
            assert read_table(data_settings) == result
    assert 100 < example_count < 200


def test_irregular_lines_are_handled_alike_by_both_parsers(csv_path, monkeypatch, caplog):
    rng = random.Random(0)
    odd_lines = ["", " ", ",,", "a,b,y", '"a","b","y"', "1,2", "1,2,3,4", "1,2,3,", "\0\0", "1,\0\0007,8,9"]
    odd_lines += ['1,"x,y",3', '1,"x', 'y",3', '1,"x""",3', "a1,b,3"]
    convert_records = RecordConverter.convert_records
    slow_calls = []

    def count_and_convert(converter, records):
        slow_calls.append(len(records))
        return convert_records(converter, records)

    def read_outcome(data_settings):
        caplog.clear()
        try:
            examples = Source(csv_path, data_settings).read()
        except FedgeError as error:
            return str(error)
        return examples.x.tobytes(), examples.y.tobytes(), caplog.text

    for _ in range(150):
        lines = [f"{index},x,{index}.5" for index in range(8)]
        for line in rng.sample(odd_lines, 2):
            lines.insert(rng.randint(1, 8), line)
        terminator = rng.choice(["\n", "\r\n", "\r", "\r\r\n"])
        text = "".join(line + terminator for line in ["a,b,y", *lines])
        csv_path.write_bytes(text.replace(",", rng.choice(",; ")).encode())
        data_settings = Data(
            categories={"b": ("x",)}, label="y", window=2, stride=1, missing=rng.choice(["error", "drop"])
        )
        with monkeypatch.context() as patch:
            patch.setattr(RecordConverter, "convert_records", count_and_convert)
            outcome = read_outcome(data_settings)
            patch.undo()
            patch.setattr(RecordConverter, "convert_text", lambda *_: None)
            assert read_outcome(data_settings) == outcome, text
    assert len(slow_calls) < 75
