"""Where the server listens, and the key that it needs to listen beyond this machine."""

import errno
import ipaddress
import logging
import os
import re
import socket

from homespun.errors import InputError

KEY_VARIABLE = "HOMESPUN_API_KEY"

log = logging.getLogger(__name__)


def read_key(api_key: str | None) -> str | None:
    """The key that was given, or else the environment's. No message ever quotes it."""
    if api_key is None:
        api_key = os.environ.get(KEY_VARIABLE) or None
    if api_key is not None and not (isinstance(api_key, str) and re.fullmatch(r"[!-~]+", api_key)):
        raise InputError("The API key travels in a header, so it must be one or more ASCII characters without spaces.")
    return api_key


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    """What decides is the address that `host` resolves to, whatever it is called."""
    if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port <= 65535:
        raise InputError(f"port cannot be {port!r}: it should be from 1 to 65535, or 0 for any free one.")
    family, ip = _resolve(host)
    is_loopback = ipaddress.ip_address(ip).is_loopback
    if not is_loopback and not has_key:
        raise InputError(
            f"Other machines can reach {host}, so serving there needs a key. "
            f"Set {KEY_VARIABLE} or --api-key to a long random text, or leave out --host."
        )
    try:
        listener = socket.create_server((ip, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use. Choose another with --port, or --port 0 for any.") from None
        if error.errno == errno.EADDRNOTAVAIL:
            raise InputError(f"host {host} is not an address of this machine. 0.0.0.0 means all of them.") from None
        raise InputError(f"Cannot listen at {host}, port {port}: {error.strerror}. Try another --port.") from None
    # Connections inherit this, and send each token at once. asyncio sets it only on sockets that it has made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if not is_loopback:
        log.warning(
            "Plain HTTP is not encrypted, so others on the network can read the key and the answers. "
            "On a network that you do not trust, leave out --host and use an SSH tunnel."
        )
    return listener


def url_of(listener: socket.socket) -> str:
    """A URL that works on this machine. 0.0.0.0 and :: are for listening, and browsers refuse them."""
    ip, port = listener.getsockname()[:2]
    ip = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ip, ip)
    return f"http://[{ip}]:{port}" if listener.family == socket.AF_INET6 else f"http://{ip}:{port}"


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """A name with both kinds of address, such as localhost, gets its IPv4 one, which every client tries."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(
            f"host cannot be {host!r}: it should be a name or an address of this machine, such as 127.0.0.1, "
            "with no port."
        ) from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(address[0])
