import fcntl
import socket
import struct

import pytest

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """These clients run the model's commands and report to their makers, so they get no network."""
    assert socket.if_nameindex() == [(1, "lo")], "run these tests with scripts/test-agents"
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
