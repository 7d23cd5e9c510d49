"""Tests of envelopes and invites. Signatures are verified with the cryptography package."""

import random

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from fedge import _core
from fedge.errors import FedgeError
from fedge.protocol import envelope
from fedge.protocol.invite import Invite
from fedge.protocol.messages import Announcement, CheckIn, DownlinkMessage, EnrollmentRequest, UplinkMessage

KEY = bytes(range(32))
UPLINK_MESSAGE = UplinkMessage(1, 2, 3, CheckIn(wake_period_seconds=5))
ENROLLMENT_REQUEST = EnrollmentRequest("pi", KEY, KEY)


def generate_corruptions(data):
    """Yield every truncation of `data`, and a one-bit flip in each of its bytes."""
    yield from (data[:length] for length in range(len(data)))
    yield from (data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :] for index in range(len(data)))


@pytest.mark.parametrize(
    ("sealed", "unseal", "expected"),
    [
        (
            envelope.seal_message(KEY, UPLINK_MESSAGE),
            lambda data: envelope.unseal_message(KEY, data, UplinkMessage),
            UPLINK_MESSAGE,
        ),
        (
            envelope.seal_enrollment_request(_core.get_sealing_public_key(KEY), ENROLLMENT_REQUEST)[0],
            lambda data: envelope.open_enrollment_request(KEY, data)[0],
            ENROLLMENT_REQUEST,
        ),
        (
            envelope.sign_announcement(KEY, Announcement(1, 2, 3)),
            lambda data: envelope.verify_announcement(_core.get_signing_public_key(KEY), data),
            Announcement(1, 2, 3),
        ),
    ],
    ids=["sealed", "enrollment", "signed"],
)
def test_truncated_or_modified_envelope_is_rejected(sealed, unseal, expected):
    assert unseal(sealed) == expected
    for data in generate_corruptions(sealed):
        with pytest.raises(ValueError):
            unseal(data)


def test_reflected_message_or_wrong_key_is_rejected():
    with pytest.raises(ValueError, match="altered"):
        envelope.unseal_message(KEY, envelope.seal_message(KEY, UPLINK_MESSAGE), DownlinkMessage)
    with pytest.raises(ValueError, match="altered"):
        envelope.unseal_message(bytes(32), envelope.seal_message(KEY, UPLINK_MESSAGE), UplinkMessage)


def test_each_enrollment_derives_a_new_shared_key():
    keys = set()
    for _ in range(3):
        sealed, key = envelope.seal_enrollment_request(_core.get_sealing_public_key(KEY), ENROLLMENT_REQUEST)
        assert envelope.open_enrollment_request(KEY, sealed)[1] == key
        keys.add(key)
    assert len(keys) == 3


def test_signatures_are_ed25519():
    message = random.Random(0).randbytes(100)
    signed = _core.sign(KEY, message)
    Ed25519PublicKey.from_public_bytes(_core.get_signing_public_key(KEY)).verify(signed[:64], message)
    assert signed[64:] == message


@pytest.mark.parametrize("name", ["", "a/b", "a+", "#", "<b>", "a\x1b[2J", "a\n", "~a", "..", "x" * 65])
def test_name_with_special_characters_is_rejected(name):
    with pytest.raises(FedgeError, match="letters, digits"):
        envelope.check_name(name, "a device")


def test_invite_accepts_bom_and_crlf_and_reports_truncation(tmp_path):
    invite = Invite(fleet="f", name="pi", address="mqtt://h:1", sealing_key=KEY, signing_key=KEY, secret=KEY)
    path = tmp_path / "pi.invite"
    invite.save(path)
    text = path.read_text()
    path.write_text("\ufeff" + text, newline="\r\n")
    assert Invite.load(path) == invite
    path.write_text(text[:50])
    with pytest.raises(FedgeError, match="not a whole invite"):
        Invite.load(path)
