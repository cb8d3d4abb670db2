"""Where the server listens, and the key that it asks for. Needs neither PyTorch nor FastAPI."""

import ipaddress
import os
import re
import socket

from jaxmodel.support.errors import InputError, require

KEY_VARIABLE = "TORCH_BRIDGE_API_KEY"
STALL_SECONDS = 60
"""A client that sends no body for this long, or takes none of its answer, is dropped."""


def api_key(given: str | None) -> str | None:
    """The key of the flag, or else of the environment."""
    source = KEY_VARIABLE if given is None else "--api-key"
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    require(key != "", f"{source} is empty; give a key, or leave it out")
    require(
        key is None or re.fullmatch(r"[!-~]+", key),
        f"{source} cannot go into a header; use only ASCII, without spaces or line breaks",
    )
    return key


def is_loopback(host: str) -> bool:
    """Whether this is an IP address of this machine alone."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, *, has_key: bool) -> socket.socket:
    """A listening socket. Clients that connect wait until the model has loaded."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(
            f"--host {host!r} is no address of this machine; give one such as 127.0.0.1, "
            "without a scheme or a port"
        ) from None
    family, *_, address = min(found)  # IPv4, if the name has both.
    require(
        has_key or is_loopback(str(address[0])),
        f"other machines can reach --host {host}, so it needs a key; "
        f"set {KEY_VARIABLE}, or give --api-key",
    )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(
            f"cannot listen on {host}, port {port} ({reason}); give another --host or --port"
        ) from None
    # Connections inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
