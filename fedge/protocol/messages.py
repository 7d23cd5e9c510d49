"""The wire messages. Each request comes from a device, is idempotent, and is repeated until answered."""

from enum import IntEnum
from typing import Annotated, Literal, TypeAlias, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from fedge.protocol.fields import (
    BlobSize,
    ByteRanges,
    Digest,
    Key,
    RunIds,
    Seconds,
    ShortDigest,
    ShortText,
    Unsigned,
)
from fedge.protocol.limits import (
    MAX_DEVICE_RUNS,
    MAX_ROUND_TRIP_SECONDS,
    MAX_SLOT_COUNT,
    MAX_WAKE_PERIOD_SECONDS,
    WINDOW_CHUNKS,
)
from fedge.protocol.reasons import ReasonCode

TaskKind: TypeAlias = Literal[
    "prepare", "statistics", "train", "evaluate", "deliver", "keys", "share", "mask", "confirm", "reveal",
    "count",
]  # fmt: skip
TASK_KINDS: tuple[TaskKind, ...] = get_args(TaskKind)  # A kind is sent as its index, so append new ones.
# "phase" is a task's `phase_payload`, if that exceeds one chunk.
BlobName: TypeAlias = Literal["job", "plan", "frozen", "preprocessing", "shared", "bases", "phase", "query"]

# The phases of secure aggregation. A device first sends its keys as the result of the task itself,
# so a "keys" task occurs only after scale estimation.
SECURE_AGGREGATION_PHASES: tuple[TaskKind, ...] = ("keys", "share", "mask", "confirm", "reveal")


class Message(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The base of all messages. Fields are encoded by position, so append new ones, with a default."""


class Blob(Message, frozen=True):
    """The descriptor of binary content that is transferred in chunks."""

    digest: Digest
    size: BlobSize


class ModelDelta(Message, frozen=True):
    """The change from the model with the digest `base` to the model with `digest`.

    A device receives both digests shortened. Its download log stores this encoding.
    """

    digest: Digest
    base: Digest = b""  # Empty if the blob is a snapshot.
    blob: Blob | None = None  # None if the device already has the model, or has `data`.
    data: bytes = b""  # A small blob is sent inline.


class Chunk(Message, frozen=True, tag=0):
    """One part of the blob with `digest`, in either direction."""

    digest: Digest
    offset: Unsigned
    data: bytes


class VersionMismatch(Message, frozen=True, tag=9):
    """The substitute for the content of an authentic message in another `version` of the protocol."""

    version: Unsigned


# Messages from a device. Reasons are converted to codes both when a message is built and when it is decoded.


class EnrollmentRequest(Message, frozen=True):
    """A request to join the fleet, with the invite's secret and the device's public signing key."""

    name: ShortText
    secret: Key
    public_key: Key


class LinkReport(Message, frozen=True):
    """The limits of a device's link. A device on a fast link sends none."""

    chunk_bytes: Unsigned  # The largest blob that a task may contain.
    round_trip_seconds: Annotated[int, Meta(ge=0, le=MAX_ROUND_TRIP_SECONDS)]


class JobStatus(Message, frozen=True):
    """A device's status in one run, for whose job it has tried to prepare."""

    run_id: Digest
    job_id: ShortDigest  # It changes if the run is resumed with other settings.
    model_id: ShortDigest = b""
    example_count: Unsigned = 0
    reason_code: ReasonCode = ReasonCode.NONE  # The reason why it cannot work on the job.
    is_unreadable: bool = False  # It accepts no task of the run, not even the final model's delivery.

    def __post_init__(self) -> None:
        if self.reason_code:
            force_setattr(self, "reason_code", ReasonCode(self.reason_code))


class ModelReport(Message, frozen=True):
    """The slots in which a device differs from the manifest that it has. manifest.py describes both."""

    manifest_id: ShortDigest
    # By slot index, the model that it holds instead, if any.
    other_ids: Annotated[dict[Unsigned, ShortDigest | None], Meta(max_length=MAX_SLOT_COUNT)]
    # The slots whose model it has declined, or could not export.
    skipped_indices: Annotated[tuple[Unsigned, ...], Meta(max_length=MAX_SLOT_COUNT)] = ()


class CheckIn(Message, frozen=True, tag=1):
    """A device's status. The server responds with a task or a wait."""

    jobs: Annotated[tuple[JobStatus, ...], Meta(max_length=MAX_DEVICE_RUNS)] = ()
    pause_code: ReasonCode = ReasonCode.NONE  # The reason why it accepts no task at all.
    busy_run_id: Digest = b""  # The run whose task it is executing, or whose update awaits its receipt.
    # Set by a device that exits between wakes. It is 0 if the device does not know its period.
    wake_period_seconds: Annotated[int, Meta(ge=0, le=MAX_WAKE_PERIOD_SECONDS)] | None = None
    link: LinkReport | None = None
    models: ShortDigest | ModelReport = b""  # The former is the id of a manifest whose models it all holds.

    def __post_init__(self) -> None:
        if self.pause_code:
            force_setattr(self, "pause_code", ReasonCode(self.pause_code))


class DeviceReport(Message, frozen=True):
    """What the dashboard shows about a device's software."""

    version: Annotated[str, Meta(max_length=32)] = ""
    error: ShortText = ""  # It is empty unless the device's policy sets `share_errors`.


class ReportingCheckIn(CheckIn, frozen=True, tag=8):
    """A check-in with a `report`. It has its own tag, so that other check-ins carry no byte for that."""

    report: DeviceReport = DeviceReport()


class FetchRequest(Message, frozen=True, tag=2):
    """A request to download each of `ranges` of a blob as one chunk."""

    digest: Digest
    ranges: ByteRanges
    link: LinkReport | None = None


class UpdateOffer(Message, frozen=True, tag=3):
    """The offer of a task's result. The server responds with a chunk request or a receipt."""

    run_id: Digest
    stage: Unsigned
    blob: Blob
    model_id: ShortDigest = b""  # The device's cached model.


class InlineUpdate(Message, frozen=True, tag=4):
    """The first offer of a result that fits in one chunk. The server computes its digest and size."""

    model_id: ShortDigest
    data: Annotated[bytes, Meta(min_length=1)]  # An encoded `TaskResult`.


class TaskResult(Message, frozen=True):
    """The result of one task, which is the content of an offer's blob."""

    run_id: Digest
    stage: Unsigned
    example_count: int
    payload: memoryview
    scalars: Annotated[dict[ShortText, float], Meta(max_length=20)] = {}  # For the algorithm.
    failure: ReasonCode = ReasonCode.NONE  # The reason why there is no payload.

    def __post_init__(self) -> None:
        if self.failure:
            force_setattr(self, "failure", ReasonCode(self.failure))


# Messages from the server.


class EnrollmentAccepted(Message, frozen=True, tag=10):
    """The device is now a member of the fleet. No version of the protocol may change this message."""


class DeviceRefused(Message, frozen=True, tag=11):
    """The server rejects the device, for example because it is revoked or a clone.

    No version of the protocol may change this message.
    """

    reason: ShortText
    boot: Unsigned = 0  # If set, the refusal ends once the device's boot count exceeds this.


class TaskInputs(Message, frozen=True):
    """The run of a task, and the descriptors of its blobs. They rarely change between tasks."""

    run_id: Digest
    blobs: dict[BlobName, Blob]

    def __post_init__(self) -> None:
        if not self.blobs.keys() >= {"job", "plan"}:
            raise ValueError("a task lacks its job or plan")


class PrivacyParameters(Message, frozen=True):
    """What the server has chosen for one round under differential privacy. 0 selects the job's value.

    A device charges its budget for these values, so no choice lets the server exceed the job's epsilon.
    """

    clip: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    noise_multiplier: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    # If this is not 0, each device votes on whether the norm of its update is at most this.
    vote_threshold: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    # The rounds between a device's participations that central noise is correlated for.
    gap: Annotated[int, Meta(ge=0, le=10**6)] = 0
    # The number of rounds over which a device that starts DP-SGD in this round spreads its budget.
    participations: Annotated[int, Meta(ge=0, le=10**6)] = 0


class Task(msgspec.Struct, frozen=True, gc=False):
    """Work for a device, with the descriptors of its inputs. It is sent as a `TaskMessage`."""

    kind: TaskKind
    run_id: bytes
    stage: int
    round: int
    blobs: dict[BlobName, Blob]
    model: ModelDelta | None = None
    oldest_stage: int = 0  # The earliest stage whose updates are still accepted.
    phase_payload: bytes = b""  # The cohort's input to a phase of secure aggregation.
    # The relative error that the "auto" codec may leave in the update. With 0, the job's named codec applies.
    tolerance_percent: int = 0
    privacy: PrivacyParameters | None = None


class TaskMessage(Message, frozen=True, tag=12):
    """The wire form of a `Task`, which task_encoding.py converts."""

    kind_index: Annotated[int, Meta(ge=0, lt=len(TASK_KINDS))]
    inputs: TaskInputs | ShortDigest  # The latter refers to inputs that an earlier task contained.
    stage: Unsigned
    round: Unsigned
    tolerance_percent: Annotated[int, Meta(ge=0, le=100)] = 0
    model_id: ShortDigest = b""
    base_id: ShortDigest = b""
    delta_data: bytes = b""
    phase_payload: bytes = b""
    max_staleness: Unsigned = 0  # In stages.
    delta_blob: Blob | None = None  # Set if the delta must be fetched.
    open_run_ids: RunIds | None = None  # As in `Wait`. Each "prepare" task has it.
    privacy: PrivacyParameters | None = None

    def __post_init__(self) -> None:
        if not self.model_id and TASK_KINDS[self.kind_index] in ("train", "evaluate", "deliver"):
            raise ValueError("a task lacks its model")


class Wait(Message, frozen=True, tag=13):
    """There is no task now. The device checks in again within `seconds`."""

    seconds: Seconds
    done: bool = False  # The device's jobs are over, and have no further task for it.
    is_idle: bool = False  # No task is expected, so the device may wait `IDLE_POLL_INTERVAL_SECONDS`.
    # The runs that the device is in. It is set if the device has reported another, which it then closes.
    open_run_ids: RunIds | None = None


class ManifestMessage(Message, frozen=True, tag=30):
    """The models that the device should hold. It responds with a check-in, which lists those it lacks."""

    manifest: bytes
    is_final: bool = False  # Its jobs are over once it holds them.


class PacingAdvice(Message, frozen=True, tag=22):
    """A push under a broker's quota: a working device reports only every `seconds`, and retries later."""

    seconds: Seconds


class SleepAdvice(Message, frozen=True, tag=20):
    """A push to a device that exits between wakes: no task is expected for the next `seconds`."""

    seconds: Unsigned


class FinishRequest(Message, frozen=True, tag=21):
    """A push to a device that is training, whose update is needed soon.

    Unless its epochs end within `finish_seconds`, it stops within `stop_seconds` and sends a partial update.
    """

    finish_seconds: Seconds
    stop_seconds: Seconds
    run_id: Digest = b""  # The training of any other run is unaffected.


class ChunkRequest(Message, frozen=True, tag=14):
    """A request to upload the start of the offered update's missing `ranges`, in chunks of any size."""

    digest: Digest
    ranges: ByteRanges
    max_chunk_count: Unsigned = WINDOW_CHUNKS


class StatusRequest(Message, frozen=True, tag=17):
    """A push to a device that seems to be offline, which responds with its offer or a check-in."""


class BlobUnavailable(Message, frozen=True, tag=15):
    """The server no longer has this blob."""

    digest: Digest


class Verdict(IntEnum):
    """The outcome of an offer."""

    ACCEPTED = 0
    LATE = 1
    REFUSED = 2


class Receipt(Message, frozen=True, tag=16):
    """The server's final decision on an offered update."""

    update_id: ShortDigest
    verdict: Verdict = Verdict.ACCEPTED
    reason: ShortText = ""


class Announcement(Message, frozen=True):
    """A broadcast that the server has connected. Devices check in at a random time within `window`."""

    boot: Unsigned
    sequence: Unsigned
    window: Seconds


Request: TypeAlias = (
    CheckIn | ReportingCheckIn | FetchRequest | UpdateOffer | InlineUpdate | Chunk | VersionMismatch
)
Response: TypeAlias = (
    EnrollmentAccepted
    | DeviceRefused
    | TaskMessage
    | Wait
    | ManifestMessage
    | SleepAdvice
    | PacingAdvice
    | FinishRequest
    | ChunkRequest
    | StatusRequest
    | BlobUnavailable
    | Receipt
    | Chunk
    | VersionMismatch
)


class UplinkMessage(Message, frozen=True):
    """A request from a device. (boot, sequence) strictly increases, which reveals replays without a clock."""

    boot: Unsigned  # The number of times that the device has started.
    instance: Unsigned  # Random for each start. Two instances with the same boot count are clones.
    sequence: Unsigned
    request: Request


class DownlinkMessage(Message, frozen=True):
    """A response or a task push from the server, with the same replay protection."""

    boot: Unsigned  # The number of times that the server has started.
    instance: Unsigned  # That of the addressed device, or 0 if the envelope authenticates it implicitly.
    sequence: Unsigned
    request_sequence: Unsigned  # The sequence of the request that is answered, or 0 for a task push.
    response: Response
