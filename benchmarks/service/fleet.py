"""A standing server and its devices as real processes, for the benchmarks of this directory."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import broker_server
from broker_server.load_test.processes import CLIENT_COMMAND, SERVER_COMMAND, LoggedProcess, ProcessGroup

DIGITS_PLAN = Path(broker_server.__file__).parent / "demo/digits.plan"


def wait_until(condition: Callable[[], object], timeout_seconds: float = 120) -> None:
    """Poll `condition` until it is true. Raise TimeoutError after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was not met within {timeout_seconds:g} s.")
        time.sleep(0.005)


class ServiceFleet(ProcessGroup):
    """A directory with a home, a job that needs every device in each round, and the devices' files."""

    def __init__(self, directory: Path, device_count: int) -> None:
        super().__init__(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self.home = directory / "home"
        self.device_names = [f"device-{index}" for index in range(device_count)]
        self.devices: dict[str, LoggedProcess] = {}
        self.server_logs: list[Path] = []
        (directory / "job.toml").write_text(
            f'[model]\nsource = "{DIGITS_PLAN}"\n[round]\nmin_devices = {device_count}\n'
        )
        rng = np.random.default_rng(0)
        centers = rng.random((10, 64))
        for name in self.device_names:
            y = rng.integers(10, size=200)
            x = centers[y] + rng.normal(0, 0.3, (len(y), 64))
            np.savez(directory / f"{name}.npz", x=x.astype(np.float32), y=y)

    def start_command(self, *arguments: object) -> LoggedProcess:
        """Start `fedge` with `arguments` on this fleet's home."""
        return self.start_process(*SERVER_COMMAND, *arguments, "--home", "home")

    def start_server(self) -> None:
        """Start `fedge serve --queue` as `self.server`."""
        self.server = self.start_command("serve", "--queue", "--listen", "127.0.0.1:0", "--page=off")
        self.server_logs.append(self.server.log_path)

    def start_device(self, name: str) -> None:
        """Start the device `name`, which stays up between jobs."""
        files = [f"{name}.invite", "--data", f"{name}.npz", "--state", name]
        self.devices[name] = self.start_process(*CLIENT_COMMAND, *files)

    def start_all(self) -> None:
        """Start the server, invite the devices, and start them."""
        self.start_server()
        wait_until(lambda: "Devices connect to" in self.server.output)
        self.start_command("invite", *self.device_names).wait()
        for name in self.device_names:
            self.start_device(name)
