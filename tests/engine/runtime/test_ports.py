import contextlib
import socket

import pytest

from engine.launch import LOOPBACK
from engine.runtime import ports


def test_a_reserved_port_is_free_for_a_server_and_given_to_nobody_else(monkeypatch):
    with ports.reserve(LOOPBACK) as held:
        port = held.getsockname()[1]
        monkeypatch.setattr(ports, "_PORTS", [port])
        monkeypatch.setattr(ports, "_MOST_TRIES", 1)
        with pytest.raises(OSError, match="No port"):
            ports.reserve(LOOPBACK)
        socket.create_server((LOOPBACK, port)).close()


def test_a_port_on_which_a_server_listens_is_not_reserved(monkeypatch):
    with socket.create_server((LOOPBACK, 0)) as server:
        monkeypatch.setattr(ports, "_PORTS", [server.getsockname()[1]])
        monkeypatch.setattr(ports, "_MOST_TRIES", 1)
        with pytest.raises(OSError, match="No port"):
            ports.reserve(LOOPBACK)


def test_the_kernel_hands_out_none_of_the_ports_that_are_reserved():
    with contextlib.ExitStack() as sockets:
        taken = [sockets.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(50)]
        assert not [one for one in taken if one.getsockname()[1] in ports._PORTS]
