"""Which addresses a job's URLs may lead to: public ones, and those that the owner lists."""

import contextlib
import ipaddress
import socket
import urllib.parse
from collections.abc import Iterable

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_GLOBAL_IPV6 = ipaddress.ip_network("2000::/3")
_CARRY_IPV4 = (ipaddress.ip_network("::ffff:0:0/96"), ipaddress.ip_network("64:ff9b::/96"))
# Some versions of Python call these global.
_NOT_PUBLIC = (
    ipaddress.ip_network("192.0.0.0/24"),  # protocol assignments, among them one cloud's metadata service
    ipaddress.ip_network("168.63.129.16/32"),  # Azure's service for its own machines
    ipaddress.ip_network("192.88.99.0/24"),  # 6to4 relays
    ipaddress.ip_network("2002::/16"),  # 6to4, which can carry a private IPv4 address
    ipaddress.ip_network("2001::/23"),  # Teredo, which can too
)


def may_connect(ip: str, host: str, port: int, listed: Iterable[str]) -> bool:
    """`host` is the name in the URL, which gave `ip`. `listed` are the entries of PRIVATE_MEDIA_HOSTS."""
    address = parsed(ip)
    if any(_allows(entry, address, host, port) for entry in listed):
        return True
    return is_public(address) and not is_this_machine(address)


def parsed(ip: str) -> Address:
    """An IPv6 address that stands for an IPv4 address gives that one."""
    address = ipaddress.ip_address(ip)
    if any(address in network for network in _CARRY_IPV4):
        return ipaddress.IPv4Address(address.packed[-4:])
    return address


def is_public(address: Address) -> bool:
    if address.version == 6 and address not in _GLOBAL_IPV6:
        return False
    if address.is_multicast or any(address in network for network in _NOT_PUBLIC):
        return False
    return address.is_global


def is_this_machine(address: Address) -> bool:
    """A rented machine may have a public address, and a request from itself would bypass its firewall."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family) as trial:
            trial.bind((str(address), 0))
    except OSError:
        return False
    return True


def _allows(entry: str, address: Address, host: str, port: int) -> bool:
    """An entry is a range, or a name or an address with or without a port, also written as a URL."""
    with contextlib.suppress(ValueError):
        return address in ipaddress.ip_network(entry, strict=False)
    try:
        url = urllib.parse.urlsplit(entry if "://" in entry else f"//{entry}")
        allows_port = url.port in (None, port)
    except ValueError:
        return False
    return allows_port and url.hostname in (host.lower().removesuffix("."), str(address))
