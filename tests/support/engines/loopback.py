"""Ports and HTTP requests for the servers that the tests start."""

import contextlib
import json
import socket
import time
import urllib.request

HOST = "127.0.0.1"
PORTS_PER_ENGINE = 100  # engines count upwards from the port that they are given
FIRST_PORTS = iter(range(21000, 32000, PORTS_PER_ENGINE))  # below those that Linux hands out itself

reservations = []


def free_ports():
    """Returns the first of a range of free ports. Its last stays taken, so that no other test run gets the range."""
    for first in FIRST_PORTS:
        *ports, last = range(first, first + PORTS_PER_ENGINE)
        with contextlib.suppress(OSError):
            reservations.append(socket.create_server((HOST, last)))
            for port in ports:
                socket.create_server((HOST, port)).close()
            return first
    raise RuntimeError("no range of loopback ports is free")


def request(port, path, body=None, timeout=100):
    """Posts `body` if there is one. Returns the answer's JSON."""
    data = None if body is None else json.dumps(body).encode()
    message = urllib.request.Request(f"http://{HOST}:{port}{path}", data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(message, timeout=timeout) as answer:
        return json.load(answer)


def wait_until(condition, servers, seconds=float("inf")):
    """`condition` makes a request, which fails until the server listens. All of `servers` must stay alive."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if condition():
                return
        assert all(server.poll() is None for server in servers), "a server has exited"
        assert time.monotonic() < deadline, f"the server took more than {seconds} s"
        time.sleep(0.2)
