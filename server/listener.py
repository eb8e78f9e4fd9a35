"""The listening socket, bound before the model loads so that a taken port is reported at once."""

import errno
import ipaddress
import socket

from server import limits
from server.errors import StartError

BACKLOG = 2048


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def bind(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses)  # IPv4 first
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a peer that leaves our bytes unread
            listener.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2000 * limits.SEND_SECONDS
            )
        listener.bind(address)
        listener.listen(BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartError(
                f"Port {port} is taken. Stop what uses it, or pass another --port."
            ) from error
        raise StartError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Check --host and --port."
        ) from error
    return listener
