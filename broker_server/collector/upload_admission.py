"""The decision to accept or refuse each update. The server makes all of them, even with many collectors."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from broker_server.collector.received_offer import ReceivedOffer
from broker_server.collector.upload_assembly import UploadAssembler
from broker_server.stage.journal import Journal, JournalEntry, PayloadLocation
from broker_server.stage.stage import Stage
from fedge._core import DecodedTensors
from fedge.protocol.fields import sanitize_text, shorten_digest
from fedge.protocol.messages import ChunkRequest, Receipt, Verdict
from fedge.storage import Disk


class CommittedUpdate(NamedTuple):
    """A device's last update in a committed stage."""

    stage: int = 0
    digest: bytes = b""


class UploadAdmission:
    """Admits at most one update per selected device to the current stage's journal.

    The caller must call `journal.sync()` before it sends an "accepted" receipt.
    """

    def __init__(self, disk: Disk, get_committed_update: Callable[[str], CommittedUpdate]) -> None:
        self._disk = disk
        self._get_committed_update = get_committed_update
        self._refusals: dict[str, Receipt] = {}
        self._admission_results: list[tuple[str, str]] = []
        self.assembler = UploadAssembler(disk)
        self.selected_devices: set[str] = set()  # These devices may still send an update.

    def open_stage(self, stage: Stage, selected_devices: Iterable[str]) -> None:
        """Open the journal of `stage`, and expect updates from the `selected_devices` that are not in it."""
        self.stage = stage
        self.journal = Journal(self._disk, stage.number)
        self.selected_devices = set(selected_devices) - self.journal.entries.keys()
        self.assembler.retain_uploads(self.selected_devices | stage.late_devices)

    def select_device(self, device: str) -> None:
        """Expect an update from `device`, and forget any earlier refusal."""
        self.selected_devices.add(device)
        self._refusals.pop(device, None)

    def handle_offer(self, device: str, offer: ReceivedOffer) -> ChunkRequest | Receipt | None:
        """Return the receipt for `offer`, or a request for its missing chunks.

        A subclass may return `None` to respond later.
        """
        if receipt := self.get_early_receipt(device, offer):
            return receipt
        try:
            result = self.assembler.handle_offer(self.stage, device, offer)
        except ValueError as error:
            return self.refuse_update(device, offer.blob.digest, sanitize_text(error))
        if isinstance(result, ChunkRequest):
            return result
        return self.accept_update(result.entry, result.payload, result.decoded)

    def expects_update(self, device: str, offer: ReceivedOffer) -> bool:
        """Return whether `device` is selected, and `offer` is for this run and within the staleness limit."""
        stage = self.stage
        may_be_stale = not stage.carried_devices or device in stage.carried_devices
        return (
            device in self.selected_devices
            and offer.run_id == stage.run_id
            and (stage.oldest_stage if may_be_stale else stage.number) <= offer.stage <= stage.number
        )

    def get_early_receipt(self, device: str, offer: ReceivedOffer) -> Receipt | None:
        """Return the receipt for a duplicate or late `offer`, or `None` if its content must be validated."""
        stage = self.stage
        is_expected = self.expects_update(device, offer)
        if is_expected and offer.stage == stage.number and device not in self.journal.entries:
            return None  # No earlier stage can have committed this update, so skip the database query.
        if device in stage.late_devices and offer.run_id == stage.run_id:
            is_expected = stage.oldest_stage <= offer.stage < stage.number  # The next stage admits it.
        digest = offer.blob.digest
        entry = self.journal.entries.get(device)
        previous = CommittedUpdate(entry.stage, entry.digest) if entry else self._get_committed_update(device)
        update_id = shorten_digest(digest)
        if digest == previous.digest:
            return Receipt(update_id)
        refusal = self._refusals.get(device)
        if refusal and refusal.update_id == update_id:
            return refusal
        if entry or not is_expected or offer.stage <= previous.stage:
            return Receipt(
                update_id, Verdict.LATE, "its round is closed, or has this device's update already"
            )
        return None

    def accept_update(
        self,
        entry: JournalEntry,
        payload: memoryview | PayloadLocation,
        decoded: DecodedTensors | None = None,
    ) -> Receipt:
        """Append `entry` to the journal with `payload`, or its location, and return the receipt."""
        self.journal.append(entry, payload, decoded)
        return self._record_result(entry.device, Receipt(shorten_digest(entry.digest)))

    def refuse_update(self, device: str, digest: bytes, reason: str) -> Receipt:
        """Refuse the update of `device` with `digest` for `reason`, and return the receipt."""
        receipt = self._refusals[device] = Receipt(shorten_digest(digest), Verdict.REFUSED, reason)
        return self._record_result(device, receipt)

    def take_admission_results(self) -> list[tuple[str, str]]:
        """Return (device, refusal reason or "") for each update that was decided since the previous call."""
        results = self._admission_results
        self._admission_results = []
        return results

    def _record_result(self, device: str, receipt: Receipt) -> Receipt:
        self.assembler.discard_upload(device)
        self.selected_devices.remove(device)
        self._admission_results.append((device, receipt.reason))
        return receipt
