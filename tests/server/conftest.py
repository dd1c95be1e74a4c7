import socket
from contextlib import ExitStack

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"server", "guarded", "strict", "tight"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def connect():
    """Opens a plain connection to a test's server, and sends the first bytes."""
    with ExitStack() as stack:

        def open_connection(server, data=b"", receive_buffer=None):
            client = stack.enter_context(socket.socket())
            if receive_buffer:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            client.settimeout(30)
            client.connect(("127.0.0.1", server.http.base_url.port))
            client.sendall(data)
            return client

        yield open_connection
