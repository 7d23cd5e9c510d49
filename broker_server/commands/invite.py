"""`fedge invite`: create the invite files that devices enroll with."""

import argparse
import math
import time
from pathlib import Path

from msgspec.structs import replace

from broker_server.commands import SECONDS_PER_UNIT, add_home_option, parse_duration
from broker_server.fleet.home_directory import DEFAULT_ADDRESS, HomeDirectory
from broker_server.fleet.registry import BrokerEndpoint
from broker_server.fleet.startup_lock import wait_for_starting_server
from fedge import cli_utils
from fedge.address import Address

SHARED_INVITE_LIFETIME_SECONDS = 30 * SECONDS_PER_UNIT["d"]
# In a new home, a `fedge serve &` on the previous line of a script has this time to take its startup lock.
SERVER_START_GRACE_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `fedge invite` to `parser`."""
    parser.add_argument("names", nargs="+", metavar="NAME", help="device name; each gets its own invite")
    add_home_option(parser)
    parser.add_argument(
        "--out", type=Path, default=".", metavar="DIR", help="output directory for NAME.invite (default: .)"
    )
    parser.add_argument(
        "--address", metavar="URL", help="broker URL for devices (default: the one that `fedge serve` used)"
    )
    parser.add_argument("--topic-prefix", metavar="PREFIX", help="the MQTT topic prefix of `fedge serve`")
    parser.add_argument(
        "--outside-broker", action="store_true", help="--address is an external broker, not managed by fedge"
    )
    parser.add_argument(
        "--uses",
        type=cli_utils.parse_positive_int,
        help="create a shared invite for this many devices, each of which enrolls under its own name",
    )
    parser.add_argument(
        "--expires",
        type=parse_duration,
        metavar="7d",
        help="invite lifetime in s, m, h or d (default: 30d with --uses, otherwise unlimited)",
    )
    tag_options = parser.add_mutually_exclusive_group()
    tag_options.add_argument(
        "--tag",
        action="append",
        dest="tags",
        metavar="TAG",
        help="a tag by which jobs can select the devices; repeat it for several (default: keep their tags)",
    )
    tag_options.add_argument(
        "--no-tags", action="store_const", const=[], dest="tags", help="remove the devices' tags"
    )


def run_command(args: argparse.Namespace) -> None:
    """Register an invite for each of `args.names`, and write the invite files to `args.out`."""
    home = HomeDirectory(args.home)
    is_address_known = home.fleet.endpoint or args.address
    wait_for_starting_server(args.home, 0 if is_address_known else SERVER_START_GRACE_SECONDS)
    stored_endpoint = home.fleet.endpoint
    endpoint = _override_endpoint(stored_endpoint or BrokerEndpoint("embedded", DEFAULT_ADDRESS.url), args)
    certificate = None
    if endpoint.broker == "managed":
        from broker_server.brokers.certificate import load_or_create_certificate

        certificate = load_or_create_certificate(home.broker_directory)

    args.out.mkdir(parents=True, exist_ok=True)
    default_lifetime_seconds = SHARED_INVITE_LIFETIME_SECONDS if args.uses else math.inf
    expires_at = time.time() + (args.expires or default_lifetime_seconds)
    invites = home.fleet.create_invites(args.names, endpoint, certificate, args.uses, expires_at, args.tags)
    tags = home.fleet.read_invite_tags()
    for invite in invites:
        path = args.out / f"{invite.name}.invite"
        invite.save(path)
        line = str(path)
        if invite_tags := tags.get(invite.name):
            line += f" (tags: {', '.join(sorted(invite_tags))})"
        record = home.fleet.get_device_record(invite.name)
        if record and not record.revoked:
            line += f" (enrolled already: it works only with {invite.name}'s current state directory)"
        print(line)
    print(f"Devices will connect to {Address.parse(endpoint.address)}. Keep each invite secret.")
    if not (stored_endpoint or args.address):
        print(
            f"No server has run in {args.home} yet, so this is the default address, which works only on "
            "this machine. For remote devices, start `fedge serve --listen` first, or pass --address."
        )


def _override_endpoint(endpoint: BrokerEndpoint, args: argparse.Namespace) -> BrokerEndpoint:
    """Return `endpoint` with `--address`, `--outside-broker` and `--topic-prefix` applied."""
    if args.address:
        address = Address.parse(args.address)
        is_external = address.username or address.alpn or args.outside_broker or endpoint.broker == "outside"
        is_managed = address.scheme == "mqtts" and not is_external
        endpoint = replace(endpoint, broker="managed" if is_managed else "outside", address=address.url)
    if args.topic_prefix is not None:
        endpoint = replace(endpoint, topic_prefix=args.topic_prefix)
    return endpoint
