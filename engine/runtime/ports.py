"""Keeps a port for a server that another process will start, stop and start again."""

import random
import socket

# Below the ports that the kernel hands out by itself, as it does for every outgoing connection.
_PORTS = range(20000, 30000)
_MOST_TRIES = 200


def reserve(host: str) -> socket.socket:
    """A UDP socket whose port is free for TCP. While it is open, no other reservation gets that port."""
    for port in random.SystemRandom().sample(_PORTS, _MOST_TRIES):
        marker = socket.socket(type=socket.SOCK_DGRAM)
        try:
            marker.bind((host, port))
            with socket.socket() as trial:
                trial.bind((host, port))
        except OSError:
            marker.close()
        else:
            return marker
    raise OSError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free on {host}.")
