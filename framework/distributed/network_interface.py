"""Chooses the network interface on which gloo listens.

By itself gloo listens on the address that its host's name resolves to. On Debian and Ubuntu that is 127.0.1.1, which no
other host can reach.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil
import torch.distributed as dist

from framework.distributed.placement import Placement

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: dist.Store, here: Placement, master: str) -> None:
    """Points gloo at the interface that leads to the other hosts, if this host's name resolves to loopback.

    It is collective. `master` is the name or address of rank 0's host.
    """
    own = _address_towards(master)
    store.set(f"address/{here.rank}", own)
    if _VARIABLE in os.environ or _address_towards(socket.gethostname()):
        return
    # On rank 0's own host, `master` may resolve to loopback too. The way to any other host then gives the interface.
    if own := own or next(filter(None, map(_address_towards, _published_addresses(store, here))), ""):
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address.partition("%")[0] == own for each in addresses):
                os.environ[_VARIABLE] = name


def _published_addresses(store: dist.Store, here: Placement) -> Iterator[str]:
    return filter(None, (store.get(f"address/{rank}").decode() for rank in range(here.world_size)))


def _address_towards(host: str) -> str:
    """Returns this host's address on the route to `host`, or "" if that is loopback or there is no route."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # only looks the route up: nothing is sent
            own = probe.getsockname()[0]
    except OSError:
        return ""
    return "" if ipaddress.ip_address(own).is_loopback else own
