"""The embedded broker's entry point. Its argument is the file descriptor of a listening socket."""

import asyncio
import logging
import os
import socket
import sys
import threading
from functools import partial


def exit_with_parent() -> None:
    """Block until standard input closes, as it does when the parent process ends, and then exit."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


async def run_broker(listener: socket.socket) -> None:
    """Serve MQTT on `listener` forever, and print "ready" once connections are accepted."""
    # This import is slow, so it comes after the start of the `exit_with_parent` thread.
    from amqtt.broker import Broker

    broker = Broker(
        {
            "listeners": {"default": {"type": "external"}},
            "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
        }
    )
    await broker.start()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit this option.
    server = await asyncio.start_server(
        partial(broker.stream_connected, listener_name="default"), sock=listener, backlog=socket.SOMAXCONN
    )
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    logging.disable()  # amqtt logs each client disconnection as an error.
    asyncio.run(run_broker(socket.socket(fileno=int(sys.argv[1]))))
