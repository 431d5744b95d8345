"""An address for Ollama that no web page can call.

Ollama takes no key, has no Unix socket, and always answers pages of localhost and browser extensions.
"""

import contextlib
import itertools
import secrets
import socket

from engine.launch import LOOPBACK

# Browsers refuse to connect to these: they are among the Fetch standard's "bad ports".
BROWSER_BLOCKED_PORTS = (10080, 6566, 6665, 6666, 6667, 6668, 6669, 6697)
# Taken in turn: a worker's engines all choose before any of them listens, so each would find the first free.
_next_ports = itertools.cycle(BROWSER_BLOCKED_PORTS)


def choose(fallback_port: int) -> str:
    """A blocked port on a random loopback address, so that workers do not compete for it, as `host:port`."""
    random_host = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
    for host in (random_host, LOOPBACK):  # macOS has only the second
        for port in itertools.islice(_next_ports, len(BROWSER_BLOCKED_PORTS)):
            with contextlib.suppress(OSError), socket.create_server((host, port)):
                return f"{host}:{port}"
    return f"{LOOPBACK}:{fallback_port}"
