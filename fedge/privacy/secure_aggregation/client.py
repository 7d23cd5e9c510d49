"""The device side of secure aggregation. It verifies everything that the server sends.

A member responds to each phase once, and its state is stored with the response before that is sent. So
neither a restart nor a repeated request can extract two updates under one mask, or both shares of a peer.
"""

import os
from collections.abc import Callable
from typing import Self

import msgspec

from fedge import _core
from fedge.privacy.noise import RoundPrivacy, resolve_round_privacy
from fedge.privacy.secure_aggregation.cohort import (
    KEY_BYTES,
    MIN_COHORT_SIZE,
    Cohort,
    MemberKeys,
    Shares,
    Survivors,
    decode_bitmap,
    get_max_cohort_size,
    verify_detached,
)
from fedge.privacy.secure_aggregation.encoding import ExactWords, RingValues
from fedge.protocol.envelope import parse_message
from fedge.protocol.messages import SECURE_AGGREGATION_PHASES, TaskKind
from fedge.settings import Privacy


class CohortMember(msgspec.Struct, array_like=True):
    """A device's state in one secure sum, with one method for each phase.

    Each phase method takes the current `stage` number and the server's `payload`, and returns the response.
    It raises `ValueError` for a request that an honest server never makes.
    """

    task_digest: bytes
    stage: int  # The stage in which the public keys were sent.
    privacy: RoundPrivacy  # The settings of the update, even if a later phase has others.
    secret: bytes  # The root from which the secrets of this sum are derived.
    scale_estimated: bool = False  # Whether the update's norm has been part of a scale estimation.
    phase_index: int = 0  # The last phase entered, as an index in `SECURE_AGGREGATION_PHASES`.
    cohort: Cohort | None = None
    member_index: int = 0
    encryption_keys: dict[int, bytes] = {}  # By peer index: the key that encrypts shares to and from it.
    # By member index: a share of that member's self-mask seed, followed by a share of its pairwise secret.
    shares: dict[int, bytes] = {}
    survivors: list[int] = []  # The member indices that this member has signed.
    pending_charge: bytes = b""  # The privacy cost that the device pays with its first masked input.
    senders: bytes = b""  # The bitmap of the members that completed the share phase.

    @property
    def noise_seed(self) -> bytes:
        """The seed of this member's excess noise."""
        return self._derive_secret(b"noise")

    @classmethod
    def create(cls, task_digest: bytes, stage: int, privacy: Privacy, scale_estimated: bool = False) -> Self:
        """Create a member with a new random secret, for the task `task_digest` in `stage`."""
        return cls(task_digest, stage, resolve_round_privacy(privacy), os.urandom(KEY_BYTES), scale_estimated)

    def encode_public_keys(self, signing_secret: bytes) -> bytes:
        """Return this member's encoded `MemberKeys`, signed with the device's `signing_secret`."""
        keys = MemberKeys(
            identity=_core.get_signing_public_key(signing_secret),
            encryption=_core.get_agreement_public_key(self._derive_secret(b"cipher")),
            pairwise=_core.get_agreement_public_key(self._derive_secret(b"pairwise")),
            seed_commitment=_core.compute_digest(self._derive_secret(b"seed")),
            signature=b"",
        )
        signature = _sign_detached(signing_secret, keys.get_signed_message(self.task_digest, self.stage))
        return b"".join(keys) + signature

    def create_shares(self, stage: int, payload: bytes, signing_secret: bytes) -> bytes:
        """Join the `Cohort` in `payload`, and split this member's two secrets among its neighborhood.

        Return the encrypted shares for each neighbor, in index order.
        """
        self._enter_phase("share", stage)
        cohort = parse_message(payload, Cohort)
        own_keys = self.encode_public_keys(signing_secret)
        self.member_index = self._verify_cohort(cohort, MemberKeys.from_bytes(own_keys))
        self.cohort = cohort
        holders = cohort.graph.get_neighborhood(self.member_index)

        secrets = self._derive_secret(b"seed") + self._derive_secret(b"pairwise")
        # The first byte of a share is its x coordinate, which follows from the holder's rank in `holders`.
        prefixed_shares = _core.split_secret(secrets, cohort.graph.share_threshold, len(holders))
        shares = {index: share[1:] for index, share in zip(holders, prefixed_shares, strict=True)}
        self.shares = {self.member_index: shares[self.member_index]}
        encryption_secret = self._derive_secret(b"cipher")
        context = b"shares" + cohort.digest
        self.encryption_keys = {
            peer_index: _core.derive_shared_key(
                encryption_secret, cohort.keys[peer_index].encryption, context
            )
            for peer_index in holders
            if peer_index != self.member_index
        }
        return b"".join(
            _core.seal(key, _encode_direction(self.member_index, peer_index), shares[peer_index])
            for peer_index, key in self.encryption_keys.items()
        )

    def mask_input(
        self, stage: int, payload: bytes, encode_input: Callable[[Cohort], tuple[RingValues, ExactWords]]
    ) -> bytes:
        """Store the peers' `Shares` in `payload`, and return the masked result of `encode_input(cohort)`."""
        cohort = self._enter_cohort_phase("mask", stage)
        message = parse_message(payload, Shares)
        sender_indices = decode_bitmap(message.senders, cohort.size)
        if shortfall := cohort.graph.describe_shortfall(sender_indices):
            raise ValueError(f"too few members have sent their shares: {shortfall}")
        peer_indices = sorted(self.encryption_keys.keys() & sender_indices)
        if peer_indices != sorted(message.sealed) or self.member_index not in sender_indices:
            raise ValueError("the shares do not match the list of their senders")
        self.senders = message.senders
        for peer_index in peer_indices:
            associated_data = _encode_direction(peer_index, self.member_index)
            shares = _core.unseal(
                self.encryption_keys[peer_index], associated_data, message.sealed[peer_index]
            )
            if len(shares) != 2 * KEY_BYTES:
                raise ValueError(f"the shares from member {peer_index} are malformed")
            self.shares[peer_index] = shares

        ring_values, exact_words = encode_input(cohort)
        pairwise_secret = self._derive_secret(b"pairwise")
        masks = [(self._derive_secret(b"seed"), True)]
        for peer_index in peer_indices:
            masks.append(
                cohort.derive_pairwise_mask(pairwise_secret, self.member_index, peer_index, self.senders)
            )
        _core.apply_masks(ring_values, exact_words, masks)
        return exact_words.tobytes() + ring_values.tobytes()

    def sign_survivors(self, stage: int, payload: bytes, signing_secret: bytes) -> bytes:
        """Verify the `Survivors` in `payload`, and return their signature under `signing_secret`."""
        cohort = self._enter_cohort_phase("confirm", stage)
        indices = decode_bitmap(parse_message(payload, Survivors).bitmap, cohort.size)
        # A state that an earlier release stored has no `senders`, and holds a share of each of them.
        sender_indices = decode_bitmap(self.senders, cohort.size) if self.senders else self.shares
        if not set(indices).issubset(sender_indices) or self.member_index not in indices:
            raise ValueError("the survivor list does not match the members that have sent their shares")
        if shortfall := cohort.graph.describe_shortfall(indices):
            raise ValueError(f"too few members have survived: {shortfall}")
        self.survivors = indices
        return _sign_detached(signing_secret, cohort.get_signed_message(indices))

    def reveal_shares(self, stage: int, payload: bytes) -> bytes:
        """Verify the signed `Survivors` in `payload`, return the shares that it holds, and erase all secrets.

        The share is that of the self-mask seed for a survivor, and that of the pairwise secret for a dropout.
        The seed of this member's excess noise follows them, if the sum does not need that noise.
        """
        cohort = self._enter_cohort_phase("reveal", stage)
        self._verify_survivors(cohort, parse_message(payload, Survivors))
        survivors = set(self.survivors)
        response = b"".join(
            shares[:KEY_BYTES] if member_index in survivors else shares[KEY_BYTES:]
            for member_index, shares in sorted(self.shares.items())
        )
        if self.member_index in cohort.select_noise_revealers(self.survivors):
            response += self.noise_seed
        self.shares = {}
        self.encryption_keys = {}
        self.secret = b""
        return response

    def _verify_cohort(self, cohort: Cohort, own_keys: MemberKeys) -> int:
        """Return the index of `own_keys`. Raise `ValueError` unless `cohort` has them and is safe to join."""
        if cohort.size < MIN_COHORT_SIZE:
            raise ValueError(f"the cohort size {cohort.size} is below the minimum of {MIN_COHORT_SIZE}")
        if cohort.size > (max_size := get_max_cohort_size(self.privacy)):
            raise ValueError(f"the cohort size {cohort.size} is above this job's maximum of {max_size}")
        indices = {keys.identity: index for index, keys in cohort.keys.items()}
        if own_keys not in cohort.keys.values() or len(indices) < len(cohort.members):
            raise ValueError("the cohort omits this device, or lists a device twice")
        member_index = indices[own_keys.identity]
        if not cohort.graph.get_required_indices(member_index) <= cohort.keys.keys():
            raise ValueError("the cohort lacks the keys of this device's neighbors or of the committee")
        if self.privacy.noise_covers_sum and not cohort.scale:
            raise ValueError("scale estimation would reveal the norm of the update without noise")
        if self.scale_estimated and not cohort.scale:
            raise ValueError("the update has already been part of a scale estimation")
        try:
            for keys in cohort.keys.values():
                keys.verify_signature(self.task_digest, self.stage)
        except ValueError:
            raise ValueError("a member's keys are not signed for this round, job and model") from None
        return member_index

    def _verify_survivors(self, cohort: Cohort, survivors: Survivors) -> None:
        """Raise `ValueError` unless enough of the committee signed the list that this member signed."""
        if decode_bitmap(survivors.bitmap, cohort.size) != self.survivors:
            raise ValueError("the survivor list differs from the one that this device signed")
        threshold = cohort.graph.share_threshold
        eligible_indices = set(cohort.graph.get_committee()).intersection(self.survivors)
        signer_indices = sorted(survivors.signatures.keys() & eligible_indices)[:threshold]
        if len(signer_indices) < threshold:
            raise ValueError(
                f"too few members have signed the survivor list: {len(signer_indices)}, "
                f"with a threshold of {threshold}"
            )
        message = cohort.get_signed_message(self.survivors)
        try:
            for index in signer_indices:
                verify_detached(cohort.keys[index].identity, survivors.signatures[index], message)
        except ValueError:
            raise ValueError("another member has signed a different list of survivors") from None

    def _enter_phase(self, phase: TaskKind, stage: int) -> None:
        """Advance to `phase`. Raise `ValueError` unless it is the next phase and `stage` the next stage."""
        phase_index = SECURE_AGGREGATION_PHASES.index(phase)
        if phase_index != self.phase_index + 1 or stage != self.stage + phase_index:
            raise ValueError(f"the request for the {phase} phase is repeated or out of order")
        self.phase_index = phase_index

    def _enter_cohort_phase(self, phase: TaskKind, stage: int) -> Cohort:
        """Advance to `phase`, which comes after the share phase, and return the cohort."""
        self._enter_phase(phase, stage)
        assert self.cohort
        return self.cohort

    def _derive_secret(self, label: bytes) -> bytes:
        return _core.derive_key(self.secret, label)


def _encode_direction(sender_index: int, recipient_index: int) -> bytes:
    """Return the associated data of the shares from `sender_index` to `recipient_index`."""
    return msgspec.msgpack.encode(sender_index) + msgspec.msgpack.encode(recipient_index)


def _sign_detached(signing_secret: bytes, message: bytes) -> bytes:
    return _core.sign(signing_secret, message).removesuffix(message)
