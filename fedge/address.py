"""A broker's address, and the TLS settings that authenticate it."""

import re
import ssl
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

import msgspec

from fedge.errors import FedgeError

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_TLS_SCHEMES = ("mqtts", "wss")
_ALPN_PATTERN = re.compile(r"[!-~]{1,255}")
_FORMAT_HINT = (
    "Write it as mqtt://HOST:PORT, or mqtts://USER:PASSWORD@HOST:PORT (also ws:// and wss://), "
    "with an IPv6 address in brackets and any of / ? # @ [ ] % in the login percent-encoded."
)


class Address(msgspec.Struct, frozen=True):
    """A parsed broker URL. `str` and `repr` omit the credentials."""

    scheme: str
    host: str
    port: int
    path: str = ""
    username: str | None = None
    password: str | None = None
    alpn: str = ""  # The protocol name to request in the TLS handshake, from the URL's `?alpn=NAME`.

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse `url`. Raise FedgeError without quoting it, since any part of it may be the password."""
        try:
            parts = urlsplit(url.strip())
            port = parts.port
        except ValueError:
            raise FedgeError(f"The broker's address has a bad host or port. {_FORMAT_HINT}") from None
        if parts.scheme not in DEFAULT_PORTS:
            raise FedgeError(f"The broker's address has no known scheme. {_FORMAT_HINT}")
        if not parts.hostname or port == 0:
            raise FedgeError(f"The broker's address has a bad host or port. {_FORMAT_HINT}")
        parameters = parts.query.split("&")
        alpn_names = [unquote(item.removeprefix("alpn=")) for item in parameters if item.startswith("alpn=")]
        query = "&".join(item for item in parameters if not item.startswith("alpn="))
        path = f"{parts.path}?{query}" if query else parts.path
        has_mqtt_path = path not in ("", "/") and parts.scheme.startswith("mqtt")
        if parts.fragment or "@" in parts.path + parts.query or has_mqtt_path:
            raise FedgeError(f"The broker's address has unexpected text after the host. {_FORMAT_HINT}")
        if parts.password and not parts.username:
            raise FedgeError(f"The broker's address has a password but no user. {_FORMAT_HINT}")
        if alpn_names and parts.scheme not in _TLS_SCHEMES:
            raise FedgeError("The broker's address has ?alpn=, which needs TLS. Use mqtts:// or wss://.")
        if len(alpn_names) > 1 or not all(map(_ALPN_PATTERN.fullmatch, alpn_names)):
            raise FedgeError("?alpn= in the broker's address takes one name of 1 to 255 ASCII characters.")
        return cls(
            parts.scheme,
            parts.hostname,
            port or DEFAULT_PORTS[parts.scheme],
            path if parts.scheme.startswith("ws") else "",
            unquote(parts.username) if parts.username else None,
            unquote(parts.password) if parts.password else None,
            "".join(alpn_names),
        )

    @property
    def uses_tls(self) -> bool:
        """Whether the scheme is encrypted."""
        return self.scheme in _TLS_SCHEMES

    @property
    def without_credentials(self) -> Self:
        """This address without its username and password."""
        return msgspec.structs.replace(self, username=None, password=None)

    @property
    def url(self) -> str:
        """The full URL, including the password."""
        login = ":".join(quote(part, safe="") for part in (self.username, self.password) if part)
        host = f"[{self.host}]" if ":" in self.host else self.host
        user_info = f"{login}@" if login else ""
        separator = "&" if "?" in self.path else "?"
        alpn_parameter = f"{separator}alpn={quote(self.alpn, safe='')}" if self.alpn else ""
        return f"{self.scheme}://{user_info}{host}:{self.port}{self.path}{alpn_parameter}"

    def __str__(self) -> str:
        return self.without_credentials.url

    def __repr__(self) -> str:
        return f"Address({self})"

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [("url", str(self))]


class Tls(msgspec.Struct, frozen=True):
    """The certificate authority to trust (the system's by default), and an optional client certificate."""

    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    pinned: str | None = None  # A PEM certificate that the broker's must equal.

    def create_ssl_context(self, alpn: str = "") -> ssl.SSLContext:
        """Return a client SSL context that requests the protocol `alpn`, if that is given.

        Raise FedgeError if a certificate or key cannot be loaded.
        """
        if self.key and not self.cert:
            raise FedgeError("--key needs --cert, the certificate that belongs to the key.")
        try:
            if self.pinned:
                context = _create_pinned_context(self.pinned)
            else:
                context = ssl.create_default_context(cafile=self.ca)
                # Python 3.13 sets this flag, which rejects a CA without the keyUsage extension. Mosquitto's
                # manual creates such a CA. The chain, the dates and the host name are still verified.
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        except (OSError, ValueError) as error:
            source = "The invite's certificate" if self.pinned else f"--ca {self.ca}"
            raise FedgeError(f"{source} can't be read as a PEM certificate: {error}") from None
        try:
            if self.cert:
                # Without a password, OpenSSL would block on a terminal prompt.
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            raise FedgeError(
                f"--cert {self.cert} and --key {self.key or self.cert} must be a PEM certificate "
                f"and its key, with no passphrase: {error}"
            ) from None
        if alpn:
            context.set_alpn_protocols([alpn])
        return context


class CertificateMismatchError(ssl.SSLError):
    """The broker's certificate differs from the pinned one."""


def _create_pinned_context(pem: str) -> ssl.SSLContext:
    """Return a context that accepts only the certificate `pem`.

    The handshake proves that the broker holds the certificate's key. Host names and validity dates are
    not checked, because a device may boot with a wrong clock.
    """
    expected_der = ssl.PEM_cert_to_DER_cert(pem.strip())

    class PinnedSocket(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            super().do_handshake(block)
            if self.getpeercert(binary_form=True) != expected_der:
                self.close()
                raise CertificateMismatchError

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.sslsocket_class = PinnedSocket
    return context
