"""Choosing the address that a machine listens on, from made-up interfaces."""

import socket
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter, ValidationError

from homespun.cluster import addresses
from homespun.cluster.addresses import Address, address_hint, listen_address, local_ip_towards, parse_address
from homespun.errors import InputError


@pytest.fixture
def machine(monkeypatch):
    def make(interfaces, default_ip, release="6.8.0", down=()):
        interfaces = {"lo": "127.0.0.1"} | interfaces
        found = {name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in interfaces.items()}
        found["awdl0"] = [SimpleNamespace(family=socket.AF_INET6, address="fe80::1")]
        stats = {name: SimpleNamespace(isup=name not in down) for name in found}
        monkeypatch.setattr(addresses.psutil, "net_if_addrs", lambda: found)
        monkeypatch.setattr(addresses.psutil, "net_if_stats", lambda: stats)
        monkeypatch.setattr(addresses.platform, "release", lambda: release)
        monkeypatch.setattr(addresses, "local_ip_towards", lambda address: default_ip)

    return make


@pytest.mark.parametrize(
    ("interfaces", "default_ip", "chosen", "hint"),
    [
        ({"docker0": "172.17.0.1", "eth0": "192.168.1.5"}, "192.168.1.5", "192.168.1.5", ""),
        ({"eth0": "10.0.0.2", "wlan0": "192.168.1.5"}, "192.168.1.5", "192.168.1.5", "--listen 10.0.0.2:29500"),
        ({"utun4": "10.8.0.2", "en0": "192.168.1.5"}, "10.8.0.2", "192.168.1.5", "10.8.0.2 (utun4, a VPN)"),
        ({"docker0": "172.17.0.1", "wg0": "10.8.0.2"}, "10.8.0.2", "10.8.0.2", ""),
        ({"br-lan": "192.168.1.5", "eth1": "10.0.0.2"}, "192.168.1.5", "192.168.1.5", "10.0.0.2 (eth1)"),
        ({"bridge0": "169.254.3.4"}, "127.0.0.1", "169.254.3.4", ""),  # A Thunderbolt cable, and no router.
        ({"en5": "169.254.3.4", "en6": "10.0.0.2"}, "127.0.0.1", "10.0.0.2", "169.254.3.4 (en5)"),
        ({"unplugged": "10.0.0.2"}, "127.0.0.1", "127.0.0.1", "on no network"),
    ],
)
def test_the_local_network_is_chosen_and_the_other_networks_are_mentioned(
    machine, interfaces, default_ip, chosen, hint
):
    machine(interfaces, default_ip, down=["unplugged"])
    assert listen_address(None) == (chosen, 0)
    given = address_hint(Address(chosen, 29500))
    assert hint in given
    assert bool(hint) == bool(given)


@pytest.mark.parametrize(("ip", "behind_nat"), [("172.20.1.2", True), ("192.168.1.5", False)])
def test_wsl2_is_told_when_nobody_can_reach_it(machine, ip, behind_nat):
    machine({"eth0": ip}, ip, release="5.15.167.4-microsoft-standard-WSL2")
    assert ("networkingMode=mirrored" in address_hint(Address(ip, 29500))) == behind_nat


def test_only_a_listening_address_may_stand_for_every_interface():
    assert listen_address("0.0.0.0:65100") == ("0.0.0.0", 65100)
    assert parse_address("127.0.0.1:65100", "join") == ("127.0.0.1", 65100)
    with pytest.raises(InputError, match=r"join cannot have 0\.0\.0\.0"):
        parse_address("0.0.0.0:29500", "join")


@pytest.mark.parametrize("text", ["29500", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:65536", ":29500"])
def test_a_bad_address_names_its_setting(text):
    with pytest.raises(InputError, match=r"^listen cannot have .* IP:PORT"):
        listen_address(text)


def test_a_joiner_listens_on_the_interface_that_leads_to_the_first_machine():
    assert local_ip_towards(Address("127.0.0.1", 29500)) == "127.0.0.1"


@pytest.mark.parametrize("text", ['["127..1", 80]', '["127.0.0.1\\u001b[2J", 80]', '["127.0.0.1", 65536]'])
def test_an_address_in_a_message_can_be_dialled_and_printed(text):
    message = TypeAdapter(Address)
    assert message.validate_json('["127.0.0.1", 80]', strict=True) == Address("127.0.0.1", 80)
    with pytest.raises(ValidationError):
        message.validate_json(text)
