"""How this machine reaches a peer."""

import ipaddress
import socket

from heteps.address import Address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def ends_of_route(peer: Address) -> tuple[str, str]:
    """This machine's address on the route to `peer`, and the peer's. Connecting a datagram socket sends nothing."""
    family, *_, target = min(socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0]), str(probe.getpeername()[0])
