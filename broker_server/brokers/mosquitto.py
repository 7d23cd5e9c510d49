"""The managed broker for remote devices: Mosquitto with TLS, per-device credentials and an ACL."""

import hashlib
import logging
import os
import pwd
import re
import shutil
import threading
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from broker_server.brokers import ports
from broker_server.brokers.certificate import IDENTITY_FILE, load_or_create_certificate
from broker_server.brokers.mosquitto_process import CONFIG_FILE, MosquittoProcess, find_mosquitto
from fedge.address import Address
from fedge.errors import FedgeError
from fedge.mqtt_client import MAX_PAYLOAD_BYTES
from fedge.storage import write_atomically

SUPERVISION_INTERVAL_SECONDS = 0.2
MAX_RESTART_DELAY_SECONDS = 30
COMMON_SETTINGS = f"""\
max_packet_size {MAX_PAYLOAD_BYTES + 1024}
max_queued_messages 10000
retain_available false
set_tcp_nodelay true
sys_interval 0
connection_messages false
log_timestamp false
"""
# A username must be valid both in a password file and as a topic level.
_USERNAME_PATTERN = re.compile(r"[^\s:/+#\x00-\x1f]+")

log = logging.getLogger(__name__)


def build_acl(topics_root: str, server_username: str) -> str:
    """Return an ACL that limits each device to its own topics under `topics_root`.

    The patterns use %u, the authenticated username, because a client can choose any client ID.
    """
    return f"""\
pattern write {topics_root}/up/+/%u
pattern read {topics_root}/down/%u
pattern read {topics_root}/all

user {server_username}
topic read {topics_root}/up/#
topic write {topics_root}/down/#
topic write {topics_root}/all
"""


class ManagedMosquitto:
    """A context manager that runs Mosquitto and restarts it if it exits. Port 0 selects a free port."""

    def __init__(
        self, directory: Path, host: str, port: int, server_login: tuple[str, str], topics_root: str
    ) -> None:
        if re.search(r"[+#%\x00-\x1f]", topics_root):
            raise FedgeError(
                f"The topic root {topics_root!r} must not contain +, # or %. Change --topic-prefix."
            )
        self._executable = find_mosquitto()
        self._directory = directory
        self._config_directory = directory / "mosquitto"  # Its files are rewritten at each start.
        self._server_login = server_login
        self._topics_root = topics_root
        self._password_entries: dict[tuple[str, str], str] = {}  # The key is (username, password).
        self._system_user = "root" if os.geteuid() == 0 else None
        self._lock = threading.Lock()  # It guards the process and the configuration files.
        self._process: MosquittoProcess | None = None
        self._stop_requested = threading.Event()
        self._supervisor = threading.Thread(
            target=self._supervise_process, name="fedge-mosquitto", daemon=True
        )
        self._local_port = 0
        self.host = host
        self.port = port
        self.set_logins({})

    @property
    def local_address(self) -> Address:
        """The address of the server's own listener, on loopback and without TLS. It is valid once started."""
        return Address("mqtt", "127.0.0.1", self._local_port, "", *self._server_login)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def set_logins(self, logins: Mapping[str, str]) -> None:
        """Replace the devices' credentials with `logins`, which maps usernames to passwords.

        A client whose username is removed is disconnected. Raise `FedgeError` if a login is invalid.
        """
        if self._server_login[0] in logins:
            raise FedgeError(f"No device can be named {self._server_login[0]!r}: that is the server's login.")
        with self._lock:
            entries = {
                login: self._password_entries.get(login) or _format_password_entry(*login)
                for login in (self._server_login, *logins.items())
            }
            if self._process and entries != self._password_entries:
                self._write_file("passwords", "".join(entries.values()))
                self._process.reload_config()
            self._password_entries = entries

    def __enter__(self) -> Self:
        with (
            ports.open_listening_socket(self.host, self.port) as public_socket,
            ports.open_listening_socket("127.0.0.1", 0) as local_socket,
        ):
            bind_address, self.port = public_socket.getsockname()[:2]
            self._local_port = local_socket.getsockname()[1]
        load_or_create_certificate(self._directory)
        with self._lock:
            self._config_directory.mkdir(exist_ok=True)
            self._config_directory.chmod(0o711)
            identity = (self._directory / IDENTITY_FILE).read_text()
            self._write_file(IDENTITY_FILE, identity)
            # Drop root privileges if the account `mosquitto` exists and the port is unprivileged.
            if self._system_user and self.port >= 1024:
                with suppress(LookupError, OSError):
                    shutil.chown(self._config_directory / IDENTITY_FILE, "mosquitto")
                    self._system_user = "mosquitto"
                    self._write_file(IDENTITY_FILE, identity)
            self._write_file("acl", build_acl(self._topics_root, self._server_login[0]))
            self._write_file("passwords", "".join(self._password_entries.values()))
            self._write_file(CONFIG_FILE, self._build_config(bind_address))
            self._process = MosquittoProcess(self._executable, self._config_directory)
        self._supervisor.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_requested.set()
        self._supervisor.join()
        with self._lock:
            assert self._process
            self._process.stop()
            self._process = None

    def _supervise_process(self) -> None:
        """Drain Mosquitto's log, and restart it with exponential backoff whenever it has exited."""
        delay_seconds = SUPERVISION_INTERVAL_SECONDS
        while not self._stop_requested.wait(delay_seconds):
            with self._lock:
                assert self._process
                self._process.read_log()
                if self._process.is_alive:
                    continue
                self._process.stop()
                try:
                    self._process = MosquittoProcess(self._executable, self._config_directory)
                    log.warning("Mosquitto exited and was restarted.")
                    delay_seconds = SUPERVISION_INTERVAL_SECONDS
                except (FedgeError, OSError) as error:
                    log.error("%s", error)
                    delay_seconds = min(delay_seconds * 2, MAX_RESTART_DELAY_SECONDS)

    def _write_file(self, name: str, text: str) -> None:
        """Replace the file `name` atomically, after giving it the owner and group that Mosquitto requires."""
        temporary_path = self._config_directory / f"{name}.next"
        write_atomically(temporary_path, text.encode(), private=True)
        if self._system_user:
            shutil.chown(temporary_path, self._system_user, pwd.getpwnam(self._system_user).pw_gid)
        else:  # A new file inherits the group of a setgid directory, and of any directory on macOS.
            with suppress(OSError):  # Some file systems have no groups.
                os.chown(temporary_path, -1, os.getgid())
        temporary_path.replace(self._config_directory / name)

    def _build_config(self, bind_address: str) -> str:
        user_line = f"user {self._system_user}" if self._system_user else ""
        return f"""\
{user_line}
allow_anonymous false
password_file passwords
acl_file acl
{COMMON_SETTINGS}
listener {self.port} {bind_address}
certfile {IDENTITY_FILE}
keyfile {IDENTITY_FILE}
use_username_as_clientid true

listener {self._local_port} 127.0.0.1
use_username_as_clientid true
"""


def _format_password_entry(name: str, password: str) -> str:
    """Return a line of Mosquitto's password file, in its PBKDF2 format.

    One iteration is enough, because the passwords are random keys.
    """
    if not _USERNAME_PATTERN.fullmatch(name) or not password:
        raise FedgeError(f"The login {name!r} needs a password, and a name without spaces or any of : / + #.")
    salt = os.urandom(12)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, 1)
    return f"{name}:$7$1${b64encode(salt).decode()}${b64encode(digest).decode()}\n"
