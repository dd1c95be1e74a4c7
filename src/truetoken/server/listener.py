"""The HTTP socket, which is opened first so that a taken port is reported at once."""

import ipaddress
import os
import socket

from truetoken.errors import LoadError


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (socket.gaierror, UnicodeError):
        advice = "the port goes in --port" if host.count(":") == 1 else "choose another --host"
        raise LoadError(f"cannot listen on {host}: no such host; {advice}") from None
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        message = f"cannot listen on {host}:{port}: {reason}; choose another --port or --host"
        raise LoadError(message) from None


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(name: str) -> bool:
    try:
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
