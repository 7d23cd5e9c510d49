"""Measure the time and memory that a device needs to read a large CSV file, beside `pandas.read_csv`.

python -m benchmarks.device.csv_reading
"""

import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from fedge.data import Source
from fedge.settings import Data

ROW_COUNT = 1_000_000
BLOCK_ROW_COUNT = 100_000
REPEAT_COUNT = 5
SETTINGS = Data(features=tuple("abcdef"), label="activity", classes=("walk", "run"))


class Layout(NamedTuple):
    """A way to write six numbers and a class."""

    delimiter: str = ","
    decimal_mark: str = "."
    quote: str = ""
    has_timestamp: bool = False
    is_parsed_by_pandas: bool = False  # fedge always parses timestamps.


LAYOUTS = {
    "Plain": Layout(),
    "Quoted cells": Layout(quote='"'),
    "Decimal commas": Layout(";", ","),
    "ISO 8601 timestamps": Layout(has_timestamp=True, is_parsed_by_pandas=True),
    "ISO 8601 timestamps, left as text by pandas": Layout(has_timestamp=True),
}


def write_table(path: Path, layout: Layout, row_count: int) -> None:
    """Write `row_count` rows to `path`."""
    separator = layout.quote + layout.delimiter + layout.quote
    rows = np.random.default_rng(0).normal(size=(BLOCK_ROW_COUNT, 6)).tolist()
    lines = [
        layout.quote + separator.join([*(f"{value:.5f}" for value in row), "walk"]) + layout.quote + "\n"
        for row in rows
    ]
    lines = [line.replace(".", layout.decimal_mark) for line in lines]
    with path.open("w") as file:
        file.write("time," * layout.has_timestamp + layout.delimiter.join([*"abcdef", "activity\n"]))
        for start in range(0, row_count, BLOCK_ROW_COUNT):
            if layout.has_timestamp:
                times = np.datetime64("2024-01-01T00:00:00") + np.arange(start, start + BLOCK_ROW_COUNT)
                file.writelines(map("{}Z,{}".format, np.datetime_as_string(times).tolist(), lines))
            else:
                file.write("".join(lines))


def measure_milliseconds(function: Callable[[], Any]) -> float:
    """Return the CPU time of `function`."""
    started_at = time.process_time()
    function()
    return (time.process_time() - started_at) * 1000


def print_incremental_reads(path: Path) -> None:
    """Print the cost of a first and a later read. This must run first, since it reads the peak memory."""
    print("| `max_examples` | First read | Unchanged | 1,000 rows later | Peak memory added |")
    print("|---|---|---|---|---|")
    block = "0.12345,-1.23456,0.12345,-1.23456,0.12345,-1.23456,walk\n" * 1000
    with path.open("w", buffering=1) as file:
        file.writelines(["a,b,c,d,e,f,activity\n", *[block] * (ROW_COUNT // 1000)])
        baseline_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for max_examples in (10_000, None):
            source = Source(path, replace(SETTINGS, max_examples=max_examples))
            durations = [measure_milliseconds(source.read) for _ in range(2)]
            file.write(block)
            durations.append(measure_milliseconds(source.read))
            added_mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline_kib) // 1024
            cells = " | ".join(f"{duration:,.1f} ms" for duration in durations)
            print(f"| {max_examples or 'none'} | {cells} | {added_mib} MiB |")


def print_comparison(path: Path) -> None:
    """Print each layout's time beside pandas'."""
    import pandas

    print("\n| Layout | pandas | fedge | Ratio (target: 1) | Ten million rows | Ratio (target: 12) |")
    print("|---|---|---|---|---|---|")
    for name, layout in LAYOUTS.items():
        settings = replace(SETTINGS, timestamp="time") if layout.has_timestamp else SETTINGS

        def read_examples(settings: Data = settings) -> None:
            Source(path, settings).read()

        write_table(path, layout, ROW_COUNT)
        read_frame = partial(pandas.read_csv, path, sep=layout.delimiter, decimal=layout.decimal_mark)
        if layout.is_parsed_by_pandas:
            read_frame = partial(read_frame, parse_dates=["time"], date_format="ISO8601")
        durations = [
            list(map(measure_milliseconds, (read_frame, read_examples))) for _ in range(REPEAT_COUNT)
        ]
        pandas_ms, fedge_ms = np.median(durations, axis=0)
        write_table(path, layout, 10 * ROW_COUNT)
        large_ms = np.median([measure_milliseconds(read_examples) for _ in range(3)])
        print(
            f"| {name} | {pandas_ms:,.0f} ms | {fedge_ms:,.0f} ms | {fedge_ms / pandas_ms:.2f} "
            f"| {large_ms:,.0f} ms | {large_ms / fedge_ms:.1f} |"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        print_incremental_reads(Path(directory, "log.csv"))
        print_comparison(Path(directory, "log.csv"))


if __name__ == "__main__":
    main()
