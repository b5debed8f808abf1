"""The network addresses of this machine and of other hosts, and the ports that their worker processes get."""

import ipaddress
import platform
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Annotated, NamedTuple

import psutil
from pydantic import Field

from homespun.errors import InputError

PORT_LIMIT = 65000  # The workers take the ports just above their host's, and the last port of all is 65535.
DEFAULT_PORT = 29500  # Of a gateway. It is fixed so that one firewall rule lasts.
ANY_IP = "0.0.0.0"
LOOPBACK_IP = "127.0.0.1"
WSL_NAT_NETWORK = ipaddress.ip_network("172.16.0.0/12")

# How the names of interfaces begin, on Linux, macOS and Windows.
VPN_NAMES = ("tun", "utun", "tap", "wg", "ppp", "ipsec", "tailscale", "zt", "nordlynx", "cscotun", "proton")
VIRTUAL_NAMES = ("docker", "br-", "virbr", "vmnet", "vboxnet", "lxcbr", "lxdbr", "podman", "cni", "bridge1")


class Address(NamedTuple):
    """The limits are checked in a message from another machine, since this one will dial the address and print it."""

    ip: Annotated[str, Field(pattern=r"^[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*$", max_length=63)]
    port: Annotated[int, Field(ge=0, lt=2**16)]

    def __str__(self) -> str:
        return f"{self.ip}:{self.port}"


BEYOND_THE_ROUTER = Address("198.51.100.1", 9)  # Reserved for documentation, so only the default route leads there.


def parse_address(text: str, setting: str = "hosts") -> Address:
    """The address of a machine that others connect to. `setting` is what an error calls it."""
    address = _resolve(text, setting)
    if address.ip == ANY_IP:
        raise InputError(f"{setting} cannot have {ANY_IP}. Give the address at which the other machines reach it.")
    return address


def listen_address(text: str | None) -> Address:
    """Where a gateway listens: by default on the local network, with port 0, which leaves the choice to it."""
    if text is None:
        return Address(lan_ip(), 0)
    return _resolve(text, "listen")


def _resolve(text: str, setting: str) -> Address:
    name, _, port = text.rpartition(":")
    # The ports above the limit are kept for the workers of `hosts`. A gateway may have any.
    limit = PORT_LIMIT if setting == "hosts" else 2**16
    if not name or not port.isdecimal() or not 0 < int(port) < limit:
        raise InputError(f"{setting} cannot have {text!r}. Write an address as IP:PORT, such as 192.168.1.5:29500.")
    try:
        return Address(socket.gethostbyname(name), int(port))
    except (OSError, UnicodeError):
        raise InputError(
            f"{setting} names {name!r}, which has no IPv4 address. Write its IP address instead."
        ) from None


class Interface(NamedTuple):
    name: str
    ip: str

    @property
    def is_vpn(self) -> bool:
        return self.name.lower().startswith(VPN_NAMES)

    @property
    def is_virtual(self) -> bool:
        """Whether its name suggests that it leads only to this machine's own containers and virtual machines."""
        return self.name.lower().startswith(VIRTUAL_NAMES)


def interfaces() -> list[Interface]:
    """Those that are up and have an IPv4 address, other than loopback."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return [
        Interface(name, address.address)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in up and address.family == socket.AF_INET and not address.address.startswith("127.")
    ]


def local_ip_towards(address: Address) -> str:
    """This machine's own address on the route to `address`, or loopback's if there is no route."""
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        try:
            udp.connect(address)  # For UDP, this only consults the routing table. Nothing is sent.
        except OSError:
            return LOOPBACK_IP
        return str(udp.getsockname()[0])


def lan_ip() -> str:
    """This machine's address on the local network: that of the default route, unless a VPN has taken the route."""
    default_ip = local_ip_towards(BEYOND_THE_ROUTER)

    def preference(interface: Interface) -> tuple[bool, bool, bool]:
        # An address that the machine gave itself, for want of a router, may belong to a port with nothing on it.
        return interface.is_vpn, interface.ip != default_ip, ipaddress.ip_address(interface.ip).is_link_local

    candidates = [interface for interface in interfaces() if not interface.is_virtual or interface.ip == default_ip]
    return min(candidates, key=preference).ip if candidates else default_ip


def address_hint(address: Address) -> str:
    """What to do if other machines may not reach a gateway at the address that was chosen for it, or nothing."""
    if "microsoft" in platform.release().lower() and ipaddress.ip_address(address.ip) in WSL_NAT_NETWORK:
        return (
            f"Other machines cannot reach {address.ip} behind WSL2's NAT. Start the run on another machine and "
            "join it from this one, or set networkingMode=mirrored in .wslconfig."
        )
    others = [interface for interface in interfaces() if not interface.is_virtual and interface.ip != address.ip]
    if others:
        listed = ", ".join(f"{other.ip} ({other.name}{', a VPN' if other.is_vpn else ''})" for other in others)
        return (
            f"This machine also has {listed}. "
            f"If the others are on that network, add --listen {others[0].ip}:{address.port}."
        )
    if address.ip.startswith("127."):
        return "This machine is on no network, so no other can join it. Connect it, and start again."
    return ""


def transport_addresses(hosts: Sequence[Address], process_counts: Sequence[int]) -> list[Address]:
    """One address for each process, in rank order, on the ports just above its host's.

    Every host computes the same list. Hosts may share an IP address, so ports that are already taken are skipped.
    """
    taken = {hosts[0]}  # The rendezvous listens here.
    addresses = []
    for host, process_count in zip(hosts, process_counts, strict=True):
        port = host.port + 1
        for _ in range(process_count):
            while Address(host.ip, port) in taken:
                port += 1
            taken.add(Address(host.ip, port))
            addresses.append(Address(host.ip, port))
    return addresses


def loopback_addresses(count: int) -> list[Address]:
    """Free ports on this machine. The sockets stay open until all are chosen, so that no port is given twice."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK_IP, 0))) for _ in range(count)]
        return [Address(*listener.getsockname()) for listener in sockets]
