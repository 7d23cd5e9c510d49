"""Damages each file of a device and of a run in turn, in mid-transfer, on a virtual clock."""

import random

import numpy as np
import pytest

from fedge.errors import FedgeError
from tests.helpers.fault_simulation import create_simulation, list_round_devices
from tests.helpers.file_damage import DAMAGE_METHODS, damage_content


def interrupt_job(file_prefix):
    """Return a simulation whose processes were killed in round 2, while a `file_prefix` file existed."""
    simulation = create_simulation("ab", size=40_000)
    device = simulation.devices["b"]
    device.training_seconds = 1

    def has_file():
        names = [*device.disk.files, *simulation.disk.files]
        return any(name.rpartition(".")[2].startswith(file_prefix) for name in names)

    simulation.run_until(lambda: simulation.read_records())
    simulation.run_until(lambda: not has_file())
    simulation.run_until(has_file)
    device.kill(1)
    simulation.kill_server(1)
    return simulation


@pytest.mark.parametrize("method", DAMAGE_METHODS)
@pytest.mark.parametrize("file_prefix", ["download", "outbox", "upload"])
def test_job_ends_with_the_right_model_or_names_the_file(file_prefix, method):
    def get_disks(simulation):
        return simulation.disk, simulation.devices["b"].disk

    expected = interrupt_job(file_prefix)
    files = [
        (index, name)
        for index, disk in enumerate(get_disks(expected))
        for name in disk.files
        if disk.read(name)
    ]
    expected.run_to_completion()
    for disk_index, expected_name in files:
        simulation = interrupt_job(file_prefix)
        disk = get_disks(simulation)[disk_index]
        rng = random.Random(expected_name.rpartition(".")[2])
        name = expected_name.replace(expected.run.id.hex(), simulation.run.id.hex())
        content = damage_content(bytes(disk.read(name)), method, rng)
        disk.files[name] = [content]
        disk.durable[name] = content
        simulation.devices["b"].posted_stages.clear()  # A damaged update is computed again.
        try:
            simulation.run_to_completion()
        except FedgeError as error:
            assert f"{name} is damaged" in str(error)
            continue
        assert list_round_devices(simulation) == ["ab"] * 3, name
        for device in simulation.devices.values():
            np.testing.assert_array_equal(
                np.frombuffer(device.final_model, np.float32), expected.run.read_weights(), name
            )
