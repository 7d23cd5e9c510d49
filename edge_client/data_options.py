"""The `--data` options of `fedge-client`: a default source, and one for each named job."""

import glob
from collections.abc import Iterable

from fedge.errors import FedgeError
from fedge.protocol.envelope import is_valid_name


def parse_data_options(values: Iterable[str]) -> tuple[str | None, dict[str, str]]:
    """Return the default source and the sources by job name, for `values` of the form PATH or JOB=PATH.

    A value that names an existing file, such as year=2024/, is a path. The last value for a job counts.
    """
    sources: dict[str, str] = {}
    for value in values:
        job_name, separator, source = value.partition("=")
        if not (separator and is_valid_name(job_name)) or glob.glob(value):  # noqa: PTH207 (absolute)
            job_name, source = "", value
        if not source:
            raise FedgeError(f"--data {value!r} names no source. Write --data PATH or --data JOB=PATH.")
        sources[job_name] = source
    return sources.pop("", None), sources
