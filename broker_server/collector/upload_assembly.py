"""Reassembly of chunked uploads, and validation of complete updates."""

from collections.abc import Container

import msgspec

from broker_server.collector.received_offer import ReceivedOffer
from broker_server.stage.stage import Stage, ValidatedUpdate
from fedge.protocol.chunking import BlobAssembler
from fedge.protocol.limits import WINDOW_CHUNKS
from fedge.protocol.messages import Chunk, ChunkRequest
from fedge.storage import Disk, RecordLog

MAX_CHUNKS_IN_FLIGHT = 512  # This is the total for all devices. Mosquitto drops messages beyond 1,000.
_UPLOAD_FILE_PREFIX = "upload-"


class UploadAssembler:
    """Tracks one partial upload per device. Chunks are stored on `disk`, so uploads survive a restart."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._partial_uploads: dict[str, BlobAssembler] = {}

    def retain_uploads(self, devices: Container[str]) -> None:
        """Delete the partial uploads of all devices except `devices`."""
        self._partial_uploads = {
            name: upload for name, upload in self._partial_uploads.items() if name in devices
        }
        for file_name in self._disk.list_files():
            if file_name.startswith(_UPLOAD_FILE_PREFIX):
                device = file_name.removeprefix(_UPLOAD_FILE_PREFIX)
                if device not in devices:
                    self._disk.remove(file_name)

    def handle_offer(self, stage: Stage, device: str, offer: ReceivedOffer) -> ChunkRequest | ValidatedUpdate:
        """Return a request for the missing chunks of `offer`, or the update if it is complete.

        Raise `ValueError`, with the refusal reason, if the update is not valid for `stage`.
        """
        if offer.blob.size > stage.max_update_bytes:
            raise ValueError(
                f"its size of {offer.blob.size} bytes is far more than this model needs "
                f"(the limit is {stage.max_update_bytes} bytes)"
            )
        blob = offer.data
        if not blob:
            upload = self._get_or_start_upload(device, offer)
            if not upload.is_complete:
                window_size = max(1, min(WINDOW_CHUNKS, MAX_CHUNKS_IN_FLIGHT // len(self._partial_uploads)))
                return ChunkRequest(offer.blob.digest, upload.get_missing_ranges(), window_size)
            blob = upload.assemble_blob()
        return stage.validate_update(device, offer.blob.digest, offer.stage, blob)

    def handle_chunk(self, device: str, chunk: Chunk) -> None:
        """Add `chunk` to the partial upload of `device`, if it has one."""
        if upload := self._partial_uploads.get(device):
            upload.add_chunk(chunk)

    def discard_upload(self, device: str) -> None:
        """Delete the partial upload of `device`, if it has one."""
        if upload := self._partial_uploads.pop(device, None):
            upload.discard()

    def _get_or_start_upload(self, device: str, offer: ReceivedOffer) -> BlobAssembler:
        """Return the partial upload for `offer`, replacing any upload of another blob by `device`."""
        upload = self._partial_uploads.get(device)
        if upload is None or upload.blob != offer.blob:
            chunk_log = RecordLog(self._disk, f"{_UPLOAD_FILE_PREFIX}{device}")
            upload = BlobAssembler(offer.blob, chunk_log, msgspec.msgpack.encode(offer.blob))
            self._partial_uploads[device] = upload
        return upload
