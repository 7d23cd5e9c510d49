"""The server's form of an offer, which is the same for an inline and for a chunked update."""

from collections.abc import Callable
from typing import Self

import msgspec

from fedge.protocol.chunking import describe_blob
from fedge.protocol.envelope import parse_message
from fedge.protocol.messages import Blob, InlineUpdate, TaskResult, UpdateOffer


class ReceivedOffer(msgspec.Struct, frozen=True, gc=False):
    """The fields of an `UpdateOffer`, with the update itself if it was sent inline."""

    run_id: bytes
    stage: int
    blob: Blob
    model_id: bytes
    data: bytes = b""  # If it is not empty, it matches `blob`.

    @classmethod
    def from_request(
        cls, request: UpdateOffer | InlineUpdate, find_task: Callable[[], tuple[bytes, int]]
    ) -> Self:
        """Convert `request`. A malformed inline update gets the run id and stage that `find_task` returns."""
        if isinstance(request, UpdateOffer):
            return cls(request.run_id, request.stage, request.blob, request.model_id)
        try:
            result = parse_message(request.data, TaskResult)
            run_id, stage_number = result.run_id, result.stage
        except ValueError:
            run_id, stage_number = find_task()
        return cls(run_id, stage_number, describe_blob(request.data), request.model_id, request.data)
