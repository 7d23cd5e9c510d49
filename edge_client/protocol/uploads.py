"""The upload of the update in the outbox."""

from edge_client.protocol.state_store import DeviceStateStore, OutboxEntry
from edge_client.protocol.transfer_sizing import TransferSizer
from fedge.protocol import chunking
from fedge.protocol.fields import shorten_digest
from fedge.protocol.messages import Chunk, ChunkRequest, InlineUpdate, Receipt, UpdateOffer, Verdict


class Uploads:
    """Builds the messages that carry the outbox's update, until the server sends its receipt."""

    def __init__(self, store: DeviceStateStore, sizer: TransferSizer) -> None:
        self._store = store
        self._sizer = sizer
        self.offer = _build_offer(store.outbox, b"") if store.outbox else None

    def start_upload(self, entry: OutboxEntry, model_id: bytes) -> tuple[UpdateOffer | InlineUpdate, float]:
        """Store `entry` durably. Return its first request, and the seconds that this occupies the link.

        An update that fits in one chunk is sent inline. `model_id` identifies the cached model.
        """
        self._store.write_outbox(entry)
        self.offer = _build_offer(entry, model_id)
        if len(entry.update) > self._sizer.upload_window.chunk_bytes:
            return self.offer, 0.0
        return InlineUpdate(model_id, entry.update), self._sizer.start_upload(len(entry.update))

    def get_chunks(self, request: ChunkRequest) -> tuple[list[Chunk], float]:
        """Return the window of chunks that answers `request`, and the seconds that it occupies the link."""
        if not (self._store.outbox and self.offer and request.digest == self.offer.blob.digest):
            return [], 0.0
        self._sizer.confirm_upload()
        chunk_bytes, chunk_count = self._sizer.upload_window
        ranges = chunking.split_ranges(request.ranges, chunk_bytes, min(chunk_count, request.max_chunk_count))
        chunks = list(chunking.get_chunks(request.digest, self._store.outbox.update, ranges))
        return chunks, self._sizer.start_upload(sum(len(chunk.data) for chunk in chunks))

    def finish_upload(self, receipt: Receipt) -> bool:
        """Clear the outbox and return True, if `receipt` is for its update."""
        if not self.offer or receipt.update_id != shorten_digest(self.offer.blob.digest):
            return False
        self._sizer.confirm_upload()
        self._store.clear_outbox(receipt.verdict == Verdict.ACCEPTED)
        self.offer = None
        return True


def _build_offer(entry: OutboxEntry, model_id: bytes) -> UpdateOffer:
    return UpdateOffer(entry.run_id, entry.stage, chunking.describe_blob(entry.update), model_id)
