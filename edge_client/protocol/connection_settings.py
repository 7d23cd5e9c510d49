"""The broker address and credentials that a device connects with."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from edge_client.protocol.state_store import Identity
from fedge.address import Address, Tls
from fedge.protocol.envelope import derive_broker_password
from fedge.protocol.invite import Invite


@dataclass(frozen=True)
class ConnectionSettings:
    """An invite, with the user's overrides applied."""

    invite: Invite
    address: Address
    tls: Tls
    client_id: str | None

    @classmethod
    def load(
        cls, invite_path: Path, broker: str | None, topic_prefix: str | None, tls: Tls, client_id: str | None
    ) -> Self:
        """Read the invite at `invite_path`. `broker`, or else FEDGE_BROKER, overrides its address."""
        invite = Invite.load(invite_path)
        address = Address.parse(broker or os.environ.get("FEDGE_BROKER") or invite.address)
        if topic_prefix is not None:
            invite = replace(invite, topic_prefix=topic_prefix)
        is_external_broker = tls != Tls() or address.username or not address.uses_tls
        if is_external_broker:
            invite = replace(invite, certificate=None)
        return cls(invite, address, tls, client_id)

    @property
    def uses_fleet_broker(self) -> bool:
        """Whether the broker is the one that the server runs, which has a login for each device."""
        return bool(self.invite.certificate)

    def get_credentials(self, identity: Identity, username: str) -> tuple[Address, Tls]:
        """Return the address, including any login, and the TLS settings for `identity`."""
        if not self.uses_fleet_broker:
            return self.address, self.tls
        secret = self.invite.secret if identity.enrollment_request else identity.key
        address = replace(self.address, username=username, password=derive_broker_password(secret))
        return address, Tls(pinned=self.invite.certificate)
