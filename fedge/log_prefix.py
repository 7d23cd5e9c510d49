"""Prefixes log messages with the job that they concern, in a process that has several."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# The name of the job that the current thread works for, if any.
current_job_name: ContextVar[str] = ContextVar("current_job_name", default="")


@contextmanager
def prefix_log_messages() -> Iterator[None]:
    """Start each message that is logged in this context with `current_job_name` in brackets."""
    create_plain_record = logging.getLogRecordFactory()

    def create_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = create_plain_record(*arguments, **options)
        if job_name := current_job_name.get():
            record.msg = f"[{job_name}] {record.getMessage()}"
            record.args = ()
        return record

    logging.setLogRecordFactory(create_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(create_plain_record)
