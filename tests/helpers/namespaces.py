"""Two network namespaces that are connected only to each other, by a veth pair."""

import ctypes
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000


@dataclass
class Host:
    """A network namespace and its IP address."""

    name: str
    ip: str

    def build_command(self, *arguments):
        """Return a command line that runs `arguments` in this namespace."""
        return ["ip", "netns", "exec", self.name, *map(str, arguments)]

    def call_function(self, function, *arguments):
        """Call `function` in this namespace, which the threads and processes that it starts inherit."""

        def call_in_namespace():
            with Path("/run/netns", self.name).open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return function(*arguments)

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call_in_namespace).result()


def _run_ip_command(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@contextmanager
def create_host_pair():
    """Yield two `Host`s, each with an interface named `cable`. Skip the test if that is not possible."""
    hosts = [Host(f"fedge-{uuid.uuid4().hex[:8]}", f"10.77.0.{number}") for number in (1, 2)]
    with ExitStack() as stack:
        try:
            for host in hosts:
                _run_ip_command(f"netns add {host.name}")
                stack.callback(_run_ip_command, f"netns delete {host.name}")
            _run_ip_command(
                f"link add cable netns {hosts[0].name} type veth peer name cable netns {hosts[1].name}"
            )
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need Linux, iproute2 and root: {error}")
        for host in hosts:
            _run_ip_command(f"-n {host.name} address add {host.ip}/24 dev cable")
            _run_ip_command(f"-n {host.name} link set cable up")
            _run_ip_command(f"-n {host.name} link set lo up")
        yield hosts


def set_packet_loss(hosts, percent):
    """Make each of `hosts` drop `percent` of the packets that arrive from the other host."""
    rule = f"iifname cable numgen random mod 100 <= {percent - 1} drop" if percent else ""
    ruleset = f"flush ruleset\ntable inet t {{ chain c {{ type filter hook input priority 0; {rule}\n}}\n}}"
    for host in hosts:
        subprocess.run(host.build_command("nft", "-f", "-"), input=ruleset, text=True, check=True)
