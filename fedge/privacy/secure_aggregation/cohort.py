"""The constants and messages that both sides of secure aggregation share.

The protocol is that of Bonawitz et al., 2017, with signatures, on a `CohortGraph`. A device that has finished
its task responds with its public keys. The server then forms cohorts. In each later phase it sends each
member one payload, and receives one response of a known size.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from fedge import _core
from fedge.privacy.secure_aggregation import excess_noise, merkle
from fedge.privacy.secure_aggregation.graph import MAX_COMPLETE_GRAPH_SIZE, CohortGraph, compute_threshold
from fedge.protocol.fields import Digest, Key, Unsigned
from fedge.protocol.messages import Blob, BlobName, Message, PrivacyParameters, TaskKind
from fedge.settings import Privacy

MIN_COHORT_SIZE = 3
MAX_COHORT_SIZE = 4096
KEY_BYTES = 32
SIGNATURE_BYTES = 64
PUBLIC_KEYS_BYTES = 4 * KEY_BYTES + SIGNATURE_BYTES
SEALED_SHARES_BYTES = 24 + 2 * KEY_BYTES + 16  # A nonce, one share of each of two secrets, and a tag.

T = TypeVar("T")


def get_max_cohort_size(privacy: Privacy) -> int:
    """Return the size limit of a cohort under the resolved settings `privacy`.

    Each cohort adds all of the distributed noise, so such a round needs one sum. Other jobs keep complete
    graphs, which tolerate more colluders and dropouts, and leave each member more of the ring's range.
    """
    return MAX_COHORT_SIZE if privacy.noise == "distributed" else MAX_COMPLETE_GRAPH_SIZE


def partition_into_cohorts(
    devices: Sequence[T], max_size: int = MAX_COMPLETE_GRAPH_SIZE
) -> list[Sequence[T]]:
    """Partition `devices` into the minimum number of near-equal cohorts of at most `max_size`."""
    cohort_count = math.ceil(len(devices) / max_size)
    return [devices[start::cohort_count] for start in range(cohort_count)]


def compute_noise_variance_ratio(device_count: int) -> float:
    """Return the variance of the distributed noise in `device_count` summed updates, over the nominal one."""
    return math.ceil(device_count / MAX_COHORT_SIZE)


def encode_bitmap(indices: Collection[int], member_count: int) -> bytes:
    """Return one bit for each of `member_count` members, which is set for those in `indices`."""
    bits = np.zeros(member_count, bool)
    bits[list(indices)] = True
    return np.packbits(bits).tobytes()


def decode_bitmap(bitmap: bytes, member_count: int) -> list[int]:
    """Return the indices in `bitmap`. Raise `ValueError` unless it is for `member_count` members."""
    bits = np.unpackbits(np.frombuffer(bitmap, np.uint8))
    if len(bitmap) != math.ceil(member_count / 8) or bits[member_count:].any():
        raise ValueError(f"a list of members does not match the cohort size {member_count}")
    return np.flatnonzero(bits).tolist()


def compute_task_digest(
    run_id: bytes,
    round_number: int,
    kind: TaskKind,
    blobs: Mapping[BlobName, Blob],
    model_digest: bytes,
    privacy: PrivacyParameters | None = None,
) -> bytes:
    """Return the digest of the task whose results are summed.

    Members sign it with their keys, so devices with different jobs, models or noise cannot share a cohort.
    """
    fields = [run_id, round_number, kind, sorted(blobs.items()), model_digest]
    return _core.compute_digest(msgspec.msgpack.encode([*fields, privacy] if privacy else fields))


@lru_cache(maxsize=2 * MAX_COMPLETE_GRAPH_SIZE)  # Simulated members all verify the same public messages.
def verify_detached(public_key: bytes, signature: bytes, message: bytes) -> None:
    """Raise `ValueError` unless `signature` is that of `message` under `public_key`."""
    # The comparison rejects an overlong `signature`, whose extra bytes would be part of the message.
    if _core.verify(public_key, signature + message) != message:
        raise ValueError(f"a signature has {len(signature)} bytes")


class MemberKeys(NamedTuple):
    """A member's public keys for one sum."""

    identity: bytes  # The device's long-term signing key.
    encryption: bytes  # The agreement key for encrypting shares.
    pairwise: bytes  # The agreement key for the pairwise masks, which cancel in the sum.
    seed_commitment: bytes  # The digest of the seed of the member's self mask.
    signature: bytes

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Split `data`, which is `PUBLIC_KEYS_BYTES` long, into the fields."""
        return cls(data[:32], data[32:64], data[64:96], data[96:128], data[128:])

    def get_signed_message(self, task_digest: bytes, stage: int) -> bytes:
        """Return the message that `signature` covers, which binds the keys to `task_digest` and `stage`."""
        return msgspec.msgpack.encode(["keys", task_digest, stage, *self[:-1]])

    def verify_signature(self, task_digest: bytes, stage: int) -> None:
        """Raise `ValueError` unless `identity` signed these keys for `task_digest` and `stage`."""
        verify_detached(self.identity, self.signature, self.get_signed_message(task_digest, stage))


class Cohort(msgspec.Struct, frozen=True, array_like=True, dict=True):
    """The payload of the share phase. A member is identified by the index of its keys in the whole list.

    `members` is that list, or the part of it that `select_members` has chosen for one device.
    """

    members: Annotated[
        list[Annotated[bytes, Meta(min_length=PUBLIC_KEYS_BYTES, max_length=PUBLIC_KEYS_BYTES)]],
        Meta(max_length=MAX_COHORT_SIZE),
    ]
    # The factor that converts updates to ring values. It is 0 if only the exact section is summed.
    scale: Annotated[float, Meta(ge=0, le=1e30)]
    # The digest of the "bases" blob, if members sum a low-rank sketch of their updates.
    bases_digest: Digest = b""
    # The length of the random projection that members sum instead, if it is not 0.
    sample_count: Unsigned = 0
    has_wide_ring: bool = False  # Whether the ring section has 32 bits for each value, and not 16.
    removes_excess_noise: bool = False  # See `excess_noise`.
    # If `members` is a part of the list: the list's length, the part's indices, and their Merkle proof.
    total_count: Annotated[int, Meta(ge=0, le=MAX_COHORT_SIZE)] = 0
    indices: list[int] = []
    proof: list[Key] = []

    def __post_init__(self) -> None:
        if 0 < self.total_count <= MAX_COMPLETE_GRAPH_SIZE:  # Its digest would not cover `indices`.
            raise ValueError(f"a cohort of {self.total_count} must list all of its members")

    @cached_property
    def keys(self) -> dict[int, MemberKeys]:
        """The parsed keys of `members`, by member index."""
        indices = self.indices if self.total_count else range(self.size)
        return dict(zip(indices, map(MemberKeys.from_bytes, self.members), strict=True))

    @cached_property
    def digest(self) -> bytes:
        """The context of every derived key. Masks do not cancel if members received different cohorts."""
        commitment: list[bytes] | tuple[int, bytes] = self.members
        if self.size > MAX_COMPLETE_GRAPH_SIZE:
            leaves = {index: b"".join(keys) for index, keys in self.keys.items()}
            commitment = self.size, merkle.compute_root(self.size, leaves, self.proof)
        # Stored sums have derived their keys from a digest without the fields that were added later.
        compression = [self.bases_digest, self.sample_count]
        ring_format = [self.has_wide_ring, self.removes_excess_noise]
        options = compression + ring_format if any(ring_format) else compression if any(compression) else []
        return _core.compute_digest(msgspec.msgpack.encode([commitment, self.scale, *options]))

    @cached_property
    def graph(self) -> CohortGraph:
        """The graph, whose order depends on all members' keys, so that the server cannot choose it."""
        return CohortGraph(self.size, _core.derive_key(self.digest, b"graph"))

    @property
    def size(self) -> int:
        """The number of members."""
        return self.total_count or len(self.members)

    @property
    def is_whole_list(self) -> bool:
        """Whether `keys` has every member."""
        return len(self.keys) == self.size

    @property
    def ring_dtype(self) -> np.dtype[np.uint16 | np.uint32]:
        """The type of a value in the ring section."""
        return np.dtype(np.uint32 if self.has_wide_ring else np.uint16)

    @property
    def threshold(self) -> int:
        """The number of members that must respond in every phase."""
        return compute_threshold(self.size)

    def compute_noise_share(self, sum_stddev: float) -> float:
        """Return the standard deviation that each member adds, so that any sum has at least `sum_stddev`."""
        return sum_stddev / math.sqrt(self.threshold)

    def select_noise_revealers(self, survivors: Sequence[int]) -> set[int]:
        """Return those of the sorted `survivors` that reveal the seed of their excess noise."""
        if not self.removes_excess_noise:
            return set()
        return excess_noise.select_revealing_members(self.size, survivors)

    def select_members(self, indices: Collection[int]) -> Self:
        """Return this cohort, which has the whole list, with the keys of only the members `indices`."""
        sorted_indices = sorted(indices)
        return msgspec.structs.replace(
            self,
            members=[self.members[index] for index in sorted_indices],
            total_count=self.size,
            indices=sorted_indices,
            proof=merkle.build_proof(self._merkle_levels, indices),
        )

    def derive_pairwise_mask(
        self, secret: bytes, member_index: int, peer_index: int, senders: bytes
    ) -> tuple[bytes, bool]:
        """Return the seed of the mask between `member_index` and `peer_index`, and whether it is added.

        `secret` is the member's pairwise secret. The peer derives the same seed with the opposite sign. In a
        sparse graph it must also have the same bitmap of `senders`, or else the server could remove edges by
        withholding shares.
        """
        context = b"mask" + self.digest + (b"" if self.graph.is_complete else senders)
        seed = _core.derive_shared_key(secret, self.keys[peer_index].pairwise, context)
        return seed, member_index < peer_index

    def get_signed_message(self, survivor_indices: Sequence[int]) -> bytes:
        """Return the message that a member signs to confirm `survivor_indices`."""
        survivors = survivor_indices if self.graph.is_complete else encode_bitmap(survivor_indices, self.size)
        return msgspec.msgpack.encode(["survivors", self.digest, survivors])

    @cached_property
    def _merkle_levels(self) -> list[list[bytes]]:
        return merkle.build_levels(self.members)


class Shares(Message, frozen=True):
    """The payload of the mask phase."""

    senders: bytes  # The bitmap of the members that completed the share phase.
    sealed: dict[int, bytes]  # The shares that the recipient's neighbors encrypted for it, by sender index.


class Survivors(Message, frozen=True):
    """The payload of the confirm and reveal phases: the members whose masked inputs are in the sum."""

    bitmap: bytes
    signatures: dict[int, bytes]  # The committee's, by member index. It is empty in the confirm phase.
