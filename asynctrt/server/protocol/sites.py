"""Keeping other sites' web pages from a server that only this machine should reach.

A page can send to any address, but its browser then names it in `Origin`. It can also point a name
of its own at this machine, which is DNS rebinding, but that name is then in `Host`. A browser
cannot speak gRPC.
"""

import ipaddress
import re
from collections.abc import Iterable, Mapping

from asynctrt import InputError
from asynctrt.server.refusals import Refusal

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)


class Sites:
    def __init__(self, own: str, allowed: Iterable[str]) -> None:
        self._names = {"localhost", own.lower()}
        for given in allowed:
            if not (name := _name_in(given)):
                raise InputError(
                    f"--allow-host takes a name, such as models.example, not {given!r}"
                )
            self._names.add(name)
        self._last_host: bytes | None = None

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        host = headers.get(b"host", b"")
        if host != self._last_host:
            name = _name_in(text := host.decode("latin-1"))
            # No DNS lies behind an address, so it cannot have been rebound.
            if host and not (self._is_ours(name) or _address(name)):
                raise _foreign("Host", text)
            self._last_host = host
        if (origin := headers.get(b"origin")) is not None:
            if not self._is_ours(_name_in((text := origin.decode("latin-1")).partition("://")[2])):
                raise _foreign("Origin", text)
        # A page's images and scripts are fetched with no Origin. A user may follow a link.
        elif headers.get(b"sec-fetch-site") == b"cross-site" and b"sec-fetch-user" not in headers:
            raise Refusal(403, "another site's page may not use this server")

    def _is_ours(self, name: str) -> bool:
        if name in self._names or name.endswith(".localhost"):
            return True
        return (address := _address(name)) is not None and address.is_loopback


def _name_in(authority: str) -> str:
    found = _AUTHORITY.fullmatch(authority.strip().lower())
    return found[1] or found[2] if found else ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _foreign(header: str, value: str) -> Refusal:
    return Refusal(
        403, f"the {header} {value!r} is another site's; `asynctrt serve --allow-host` admits one"
    )
