"""The tags that devices get from their invites."""

import shutil
import sys

import pytest

from broker_server import cli
from broker_server.fleet.home_directory import HomeDirectory
from broker_server.fleet.registry import BrokerEndpoint
from fedge.protocol.messages import EnrollmentRequest
from tests.helpers.released_fixtures import FIXTURES


@pytest.fixture
def invite(tmp_path, monkeypatch):
    def run_invite(*arguments):
        options = [
            "--home",
            str(tmp_path / "home"),
            "--out",
            str(tmp_path),
            "--address",
            "mqtt://127.0.0.1:1",
        ]
        monkeypatch.setattr(sys, "argv", ["fedge", "invite", *arguments, *options])
        return cli.cli_utils.run_command(cli._dispatch_command)

    return run_invite


def open_registry(tmp_path):
    registry = HomeDirectory(tmp_path / "home").fleet
    registry.get_summary(0.0)
    return registry


def test_tags_change_only_on_request(invite, tmp_path):
    invite("a", "b", "c", "--tag", "kitchen", "--tag", "indoor")
    invite("a")
    invite("b", "--tag", "garden")
    invite("c", "--no-tags")
    assert invite("a", "d", "--tag", "not valid") == 2
    expected = {"a": {"kitchen", "indoor"}, "b": {"garden"}, "c": set()}
    assert open_registry(tmp_path).read_device_tags() == expected


def test_device_keeps_the_tags_of_its_revoked_shared_invite(invite, tmp_path):
    invite("image", "--uses", "5", "--tag", "camera")
    registry = open_registry(tmp_path)
    assert registry.read_shared_invite_tags() == {"image": {"camera"}}
    (shared,) = registry.create_invites(["image"], BrokerEndpoint("outside", "mqtt://127.0.0.1:1"), uses=5)
    request = EnrollmentRequest(name="image-1", secret=shared.secret, public_key=bytes(32))
    assert registry.enroll_devices([(request, bytes(32))], 0.0)[0] == [""]
    registry.revoke_devices(["image"])
    assert registry.read_device_tags() == {"image-1": {"camera"}}
    assert registry.read_shared_invite_tags() == {}


def test_devices_of_a_released_home_can_be_tagged(invite, tmp_path):
    shutil.copytree(FIXTURES / "finished/home", tmp_path / "home")
    tags = open_registry(tmp_path).read_device_tags()
    assert set(tags.values()) == {frozenset()}
    invite(min(tags), "--tag", "old")
    assert open_registry(tmp_path).read_device_tags() == tags | {min(tags): {"old"}}
