"""`fedge describe`: report on the fleet's data, before any model exists."""

import argparse
from collections.abc import Iterator
from typing import Any

from broker_server.commands import measurement
from broker_server.monitoring.formatting import align_columns, format_count
from fedge.job import Job
from fedge.protocol.fields import sanitize_text

MAX_PRINTED_VALUES = 20
_QUANTILE_TITLES = {"0": "min", "0.25": "25%", "0.5": "median", "0.75": "75%", "1": "max"}
_NOISY_QUANTILE_TITLES = {"0.05": "5%", "0.25": "25%", "0.5": "median", "0.75": "75%", "0.95": "95%"}

add_arguments = measurement.add_arguments


def run_command(args: argparse.Namespace) -> None:
    """Describe the data of the job `args.job`."""
    measurement.run_measurement("describe", args, None, _format_result)


def _format_result(result: dict[str, Any], job: Job) -> Iterator[str]:
    devices = format_count(result["devices"], "device")
    if "privacy" in result:
        yield f"{result['examples']:,} ± {result['count_stderr']:,.0f} units on {devices}."
        yield f"Each {result['privacy']['unit']} is one unit, and has a weight of 1 in every count."
        yield from _format_noisy_columns(result["columns"])
    else:
        yield f"{format_count(result['examples'], 'row')} on {devices}."
        yield from _format_exact_columns(result["columns"])
    for name, column in result["columns"].items():
        if "values" in column:
            yield ""
            rows = _format_categories(column, result.get("count_stderr"))
            yield from align_columns([[sanitize_text(name), "count", "share"], *rows])


def _format_noisy_columns(columns: dict[str, Any]) -> Iterator[str]:
    """Yield two rows for each numeric column: its estimates, and their standard errors."""
    rows = []
    for name, column in columns.items():
        if "mean" in column:
            errors = [column["mean_stderr"], column["std_stderr"], *column["quantiles_stderr"].values()]
            counts = f"{column['count']:,}", f"{column['missing']:,}"
            rows.append([sanitize_text(name), *counts, *_format_numbers(column, _NOISY_QUANTILE_TITLES)])
            rows.append(
                [
                    "  ±",
                    f"{column['count_stderr']:.0f}",
                    f"{column['missing_stderr']:.0f}",
                    *(f"{float(f'{error:.2g}'):g}" for error in errors),
                ]
            )
    if rows:
        yield ""
        yield from align_columns(
            [["", "count", "missing", "mean", "std", *_NOISY_QUANTILE_TITLES.values()], *rows]
        )
    for name, column in columns.items():
        if "hidden" in column:
            yield f"The noise hides {sanitize_text(name)}. Raise privacy.epsilon, or describe fewer columns."
        elif "mean" not in column and "values" not in column:
            yield f"{sanitize_text(name)} has no values, or too few to detect."


def _format_exact_columns(columns: dict[str, Any]) -> Iterator[str]:
    numeric_rows = [
        [
            sanitize_text(name),
            f"{column['count']:,}",
            f"{column['missing']:,}",
            *_format_numbers(column, _QUANTILE_TITLES),
        ]
        for name, column in columns.items()
        if "values" not in column
    ]
    if numeric_rows:
        yield ""
        yield from align_columns(
            [["", "count", "missing", "mean", "std", *_QUANTILE_TITLES.values()], *numeric_rows]
        )
        yield "The quantiles, min and max are estimates from a histogram, within about 1%."


def _format_numbers(column: dict[str, Any], titles: dict[str, str]) -> list[str]:
    if "mean" not in column:
        return [""] * (2 + len(titles))
    # Far from zero, three digits would not distinguish the quantiles.
    digit_count = 2 + len(f"{abs(column['mean']) / (column['std'] or abs(column['mean']) or 1):.0f}")
    quantiles = (f"{column['quantiles'][key]:.{digit_count}g}" for key in titles)
    return [
        f"{column['mean']:.{digit_count + 1}g}",
        f"{column['std']:.4g}",
        *(f"{float(text):.15g}" for text in quantiles),
    ]


def _format_categories(column: dict[str, Any], stderr: float | None) -> Iterator[list[str]]:
    counts = [(value, count, stderr) for value, count in column["values"].items()]
    if len(counts) > MAX_PRINTED_VALUES:
        counts.sort(key=lambda item: -item[1])
        rare_counts = [count for _, count, _ in counts[MAX_PRINTED_VALUES:]]
        rare_stderr = stderr and stderr * len(rare_counts) ** 0.5
        counts[MAX_PRINTED_VALUES:] = [(f"({len(rare_counts):,} more)", sum(rare_counts), rare_stderr)]
    counts += [(f"({key})", column[key], stderr) for key in ("other", "missing") if column[key]]
    for value, count, error in counts:
        yield [
            sanitize_text(value),
            f"{count:,}" + (f" ± {error:,.0f}" if error else ""),
            f"{count / max(column['count'] + column['missing'], 1):.1%}",
        ]
