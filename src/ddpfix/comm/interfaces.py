"""Chooses the network address on which gloo listens: the one that routes to the master.

gloo's own choice is whatever the host's name resolves to. That is often loopback, which goes unnoticed on a
cluster that has only ever used NCCL. `GLOO_SOCKET_IFNAME` always wins.
"""

import contextlib
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def routed_address(store: "dist.Store", all_gather: Callable[[str], list[str]]) -> str | None:
    """A collective. This rank's address, "" to leave the choice to gloo, or None if all ranks leave it."""
    own = _address_towards(_master(store))
    is_chosen = bool(os.environ.get(_VARIABLE))
    answers = [each.partition(" ")[::2] for each in all_gather(f"{is_chosen} {own}")]
    outside = [address for _, address in answers if _is_outside(address)]
    if not outside or all(chosen == str(True) for chosen, _ in answers):
        return None
    if is_chosen:
        return ""
    # On the master itself, its name may mean loopback.
    return own if _is_outside(own) else _address_towards(outside[0])


def choose_for_gloo(store: "dist.Store", rank: int, size: int) -> None:
    """A collective before `init_process_group`, whose gloo groups take an interface from the environment."""

    def all_gather(answer: str) -> list[str]:
        store.set(f"address/{rank}", answer)
        keys = [f"address/{other}" for other in range(size)]
        store.wait(keys)
        return [bytes(each).decode() for each in store.multi_get(keys)]

    if (address := routed_address(store, all_gather)) and (interface := _interface_with(address)):
        os.environ[_VARIABLE] = interface


def _master(store: Any) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR", "")


def _address_towards(host: str) -> str:
    """The kernel's choice of a source address, or "". Connecting a datagram socket sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6) if host else ():
        with contextlib.suppress(OSError, UnicodeError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, _ANY_PORT))
            return probe.getsockname()[0]
    return ""


def _is_outside(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def _interface_with(address: str) -> str | None:
    if sys.platform != "linux":
        return None
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
