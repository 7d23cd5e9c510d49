"""`fedge-client --check`: tests each step of joining a job, up to but excluding training."""

import math
import socket
import time
from concurrent.futures import Future

from edge_client.device import (
    NEW_LOGIN_TIMEOUT_SECONDS,
    Device,
    DeviceDriver,
    DriverEvent,
    RefusedError,
    StopRequest,
)
from edge_client.protocol.work_items import PreparationResult, WorkOutcome
from fedge.errors import FedgeError
from fedge.mqtt_client import Connected, Disconnected, MessageReceived

RESPONSE_TIMEOUT_SECONDS = 10.0
_BROKER_TIMEOUT_MESSAGE = (
    "The broker accepts the connection, but does not respond. Check that the address is an MQTT broker's."
)
_SERVER_TIMEOUT_MESSAGE = (
    "It does not answer. Check that `fedge serve` runs on the home that wrote this invite, with this broker "
    "and topic prefix, and that the broker lets this device use the fleet's topics."
)


class Diagnostics:
    """Observes a device's events to find the first step that fails.

    The device enrolls, as in a first run, because only an enrolled device receives the job.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._settings = device.connection_settings
        self._pending_checks = ["invite", "broker", "TLS", "login", "server", "data"]

    def run_checks(self) -> bool:
        """Print one line per check, stop at the first failure, and return whether all passed."""
        invite = self._settings.invite
        self._report_success("invite", f"for {invite.name}, in the fleet {invite.fleet}")
        try:
            self._check_tcp_connection()
            self._join_job()
        except FedgeError as error:
            failed_check = "invite" if isinstance(error, RefusedError) else self._pending_checks[0]
            print_check_result("FAILED", failed_check, error)
            return False
        return True

    def _check_tcp_connection(self) -> None:
        address = self._settings.address
        endpoint = f"{address.host}:{address.port}"
        try:
            socket.create_connection((address.host, address.port), RESPONSE_TIMEOUT_SECONDS).close()
        except OSError as error:
            raise FedgeError(
                f"{endpoint} can't be reached ({error.strerror or error}). Check the network and "
                "the firewall, and that `fedge serve` or the broker runs. --broker names another address."
            ) from None
        self._report_success("broker", f"{endpoint} answers")

    def _join_job(self) -> None:
        """Run the device until it has prepared for a job. Raise FedgeError on a failure or timeout."""
        with self._device.start_driver() as driver:
            started_at = time.monotonic()
            driver.set_exit_deadline(started_at + RESPONSE_TIMEOUT_SECONDS)
            for event in driver.receive_events():
                match event:
                    case Future():
                        self._check_preparation(event.result())
                        driver.request_exit()
                    case Disconnected():
                        self._check_disconnect(event, time.monotonic() - started_at)
                    case _:
                        self._forward_event(driver, event)
        if self._pending_checks:
            is_server_pending = self._pending_checks[0] == "server"
            raise FedgeError(_SERVER_TIMEOUT_MESSAGE if is_server_pending else _BROKER_TIMEOUT_MESSAGE)

    def _forward_event(self, driver: DeviceDriver, event: DriverEvent) -> None:
        """Pass `event` to `driver`, report the checks that it proves, and extend the timeout."""
        if isinstance(event, Connected):
            self._report_tls_success()
            self._report_success("login", "the broker accepts this device")
        elif isinstance(event, MessageReceived):
            driver.set_exit_deadline(time.monotonic() + RESPONSE_TIMEOUT_SECONDS)
        driver.handle_event(event)
        if driver.version_error:
            raise FedgeError(driver.version_error)
        if driver.is_idle:
            self._report_success("server", "it has no job for this device, so the data is not checked")
            self._pending_checks.clear()
            driver.request_exit()
        elif driver.is_working:
            detail = f"it has sent its job. This device's keys are in {self._device.state}"
            self._report_success("server", detail)
            if not isinstance(event, StopRequest):
                driver.set_exit_deadline(math.inf)  # Reading the data may take any time.

    def _check_disconnect(self, event: Disconnected, elapsed_seconds: float) -> None:
        """Raise FedgeError, unless the fleet's broker may not have loaded a new login yet."""
        if event.denied or not self._settings.address.uses_tls:
            self._report_tls_success()
        may_be_new_login = self._settings.uses_fleet_broker and elapsed_seconds < NEW_LOGIN_TIMEOUT_SECONDS
        if not (event.denied and may_be_new_login):
            raise FedgeError(event.reason)

    def _check_preparation(self, outcome: WorkOutcome) -> None:
        """Raise FedgeError if `outcome` shows that the policy or the data rules out the job."""
        assert isinstance(outcome, PreparationResult)
        if outcome.reason_code:
            self._pending_checks[0] = "policy" if outcome.retry_interval_seconds == math.inf else "data"
            raise FedgeError(
                outcome.error or f"This device would not participate: {outcome.reason_code.description}."
            )
        self._report_success("data", "it fits the job")

    def _report_tls_success(self) -> None:
        uses_tls = self._settings.address.uses_tls
        self._report_success("TLS", "the certificate is verified" if uses_tls else "not used")

    def _report_success(self, check: str, detail: str) -> None:
        """Print that `check` passed, if it is the next pending one."""
        if self._pending_checks[:1] == [check]:
            print_check_result("ok", self._pending_checks.pop(0), f"{detail}.")


def print_check_result(status: str, check: str, detail: object) -> None:
    """Print `status`, `check` and `detail` as one row of aligned columns."""
    print(f"{status:<7}{check:<8}{detail}", flush=True)
