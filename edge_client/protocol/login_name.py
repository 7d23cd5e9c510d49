"""The name under which a device with a shared invite enrolls on an external broker.

An ACL lets a device use only the topics that end in its login, so the device enrolls under that name. If
several devices share a login, the server refuses all but the first, and those take a generated name.
"""

import logging
import math
from pathlib import Path

from edge_client.protocol.connection_settings import ConnectionSettings
from edge_client.protocol.state_store import DeviceStateStore, generate_device_name
from fedge.address import Address
from fedge.protocol.envelope import is_valid_name

# The server has just answered, so silence for this long means that the ACL forbids the generated name.
GENERATED_NAME_TIMEOUT_SECONDS = 20.0

log = logging.getLogger(__name__)


class LoginNaming:
    """Renames a device in `store` that has not enrolled yet. Other devices keep their name."""

    def __init__(self, settings: ConnectionSettings, store: DeviceStateStore) -> None:
        self._invite = settings.invite
        self._store = store
        self._refusal_reason = ""
        self._refusal_deadline = math.inf
        self._login = ""
        if settings.invite.shared and store.identity.enrollment_request and not settings.uses_fleet_broker:
            self._login = _get_own_login(settings)
        if self._login and self._login != store.identity.name:
            store.rename_identity(settings.invite, self._login)

    def try_generated_name(self, refusal_reason: str, now: float) -> bool:
        """Switch to a generated name and return True, if the server has refused the login as a name."""
        identity = self._store.identity
        if not identity.enrollment_request or identity.name != self._login:
            return False
        log.info("The server refused the name %s, so a generated name is tried.", self._login)
        self._store.rename_identity(self._invite, generate_device_name(self._invite))
        self._refusal_reason = refusal_reason
        self._refusal_deadline = now + GENERATED_NAME_TIMEOUT_SECONDS
        return True

    def get_final_refusal(self, now: float) -> str:
        """Return the reason why the login was refused, if the generated name has got no response in time."""
        has_timed_out = now >= self._refusal_deadline and self._store.identity.enrollment_request
        return self._refusal_reason if has_timed_out else ""


def _get_own_login(settings: ConnectionSettings) -> str:
    """Return the username, common name or client ID that is a valid name, or an empty string."""
    username = settings.address.username
    if username and username == Address.parse(settings.invite.address).username:
        username = None  # Every device with this invite has it.
    common_name = _read_common_name(Path(settings.tls.cert)) if settings.tls.cert else None
    return next(filter(is_valid_name, filter(None, (username, common_name, settings.client_id))), "")


def _read_common_name(path: Path) -> str | None:
    """Return the subject's common name in the first certificate of the PEM file at `path`, if it has one."""
    from asn1crypto import pem, x509  # Most devices do not need it, so it is imported lazily.

    try:
        blocks = pem.unarmor(path.read_bytes(), multiple=True)
        der = next(content for label, _, content in blocks if label == "CERTIFICATE")
        return str(x509.Certificate.load(der).subject.native["common_name"])
    except (OSError, ValueError, KeyError, StopIteration):  # The TLS setup reports an unusable file.
        return None
