"""Errors and messages that pair a detail for the device's log with a reason code for the server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from fedge import plugins
from fedge.errors import FedgeError
from fedge.optional_dependencies import MissingExtraError
from fedge.protocol.reasons import ReasonCode


class CodedError(FedgeError):
    """An error whose message stays on the device, and whose `code` is sent to the server."""

    def __init__(self, message: str, code: ReasonCode = ReasonCode.UNKNOWN) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def from_code(cls, code: ReasonCode) -> Self:
        """Return an error whose message is the description of `code`."""
        return cls(f"{code.description}.", code)


class CodedText(str):
    """A gate's or policy's message, which stays on the device. Its `code` is sent to the server."""

    code: ReasonCode

    def __new__(cls, message: str, code: ReasonCode = ReasonCode.UNKNOWN) -> Self:
        text = super().__new__(cls, message)
        text.code = code
        return text


def get_reason_code(cause: object, default: ReasonCode) -> ReasonCode:
    """Return the code of an error or message, or `default` if it has none."""
    if isinstance(cause, CodedError | CodedText):
        return cause.code
    if isinstance(cause, MemoryError):
        return ReasonCode.OUT_OF_MEMORY
    if isinstance(cause, MissingExtraError):
        return ReasonCode.TABLES_EXTRA_MISSING if cause.extra == "tables" else ReasonCode.MEDIA_EXTRA_MISSING
    if isinstance(cause, BaseException):
        return get_reason_code(cause.__cause__, default)
    return default


@contextmanager
def classify_errors(default: ReasonCode, source: str) -> Iterator[None]:
    """Raise any error as a CodedError. `source` names the failing part if no user's file is at fault."""
    try:
        with plugins.wrap_user_errors(source):
            yield
    except FedgeError as error:
        raise CodedError(str(error), get_reason_code(error, default)) from error
