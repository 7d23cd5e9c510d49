"""Options, logging and exit codes that `fedge` and `fedge-client` share."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from fedge.address import Tls
from fedge.errors import FedgeError
from fedge.version import VERSION

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_REFUSED = 3
EXIT_INTERRUPTED = 130


def create_parser(program: str, description: str, example: str) -> argparse.ArgumentParser:
    """Return a parser for `program`, with a --version option and `example` in its help."""
    parser = argparse.ArgumentParser(program, **get_help_options(description, example))
    parser.add_argument(
        "--version", action="version", version=f"fedge {VERSION}", help="show the version and exit"
    )
    return parser


def get_help_options(description: str, example: str) -> dict[str, Any]:
    """Return the ArgumentParser keywords that show `description` and `example` in the help."""
    return {
        "description": description,
        "epilog": f"example:\n  {example}",
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }


def add_connection_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the options for an external broker to `parser`, and return their group."""
    group = parser.add_argument_group("external broker")
    group.add_argument(
        "--broker", metavar="URL", help="mqtt[s]://user:password@host:port, or set FEDGE_BROKER"
    )
    group.add_argument("--topic-prefix", metavar="PREFIX", help="a prefix for all of fedge's MQTT topics")
    group.add_argument(
        "--ca", metavar="FILE", help="the certificate authority that signed the broker's certificate"
    )
    group.add_argument("--cert", metavar="FILE", help="a client certificate")
    group.add_argument("--key", metavar="FILE", help="the client certificate's private key")
    group.add_argument("--client-id", metavar="ID", help="the MQTT client id, if the broker prescribes one")
    return group


def get_tls_settings(args: argparse.Namespace) -> Tls:
    """Return the TLS settings from --ca, --cert and --key in `args`."""
    return Tls(args.ca, args.cert, args.key)


def parse_positive_int(text: str) -> int:
    """Return `text` as an integer. Raise ArgumentTypeError unless it is positive."""
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def configure_logging(level: int = logging.INFO) -> None:
    """Print fedge's log messages of `level` and above to stderr, without a prefix."""
    logging.basicConfig(format="%(message)s", stream=sys.stderr)
    for package in ("fedge", "edge_client", "broker_server"):
        logging.getLogger(package).setLevel(level)


def run_command(command: Callable[[], int | None]) -> int:
    """Call `command`, and return its exit code. Print user and OS errors without a traceback."""
    try:
        exit_code = command() or 0
        sys.stdout.flush()
        return exit_code
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except FedgeError as error:
        print(error, file=sys.stderr)
        return EXIT_BAD_INPUT
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
        # Redirect stdout, or the flush at exit would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED
    except OSError as error:
        print(f"{error.filename}: {error.strerror}." if error.filename else error, file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, FileNotFoundError | IsADirectoryError) else EXIT_FAILED
