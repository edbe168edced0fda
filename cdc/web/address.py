"""Where to listen, and which `Host` headers to believe."""

import ipaddress
import re
from collections.abc import Collection
from typing import NamedTuple

from cdc.errors import ConfigError

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[A-Za-z0-9._-]+))(?::(?P<port>[0-9]{1,5}))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = Address("127.0.0.1", 8642)


def parse_address(text: str) -> Address:
    match = _HOST_AND_PORT.fullmatch(text.strip())
    if not match or not match["port"] or int(match["port"]) > 65535:
        raise ConfigError(
            f"--listen takes HOST:PORT, and {text!r} is not that.",
            f"Write {DEFAULT_ADDRESS} for this machine alone, 0.0.0.0:{DEFAULT_ADDRESS.port} for all, or off.",
        )
    return Address(match["v6"] or match["name"], int(match["port"]))


def host_name(text: str) -> str | None:
    """Without its port, as names are compared. None if it is no host."""
    match = _HOST_AND_PORT.fullmatch(text.strip())
    return (match["v6"] or match["name"]).lower().removesuffix(".") if match else None


def parse_host_name(text: str) -> str:
    if name := host_name(text):
        return name
    raise ConfigError(f"--allow-host takes a host name, and {text!r} is not one.", "Write it as in cdc.example.com.")


def is_ours(header: str, names: Collection[str]) -> bool:
    """Another site's script can reach us only under a name of its own, which it has made resolve to our address."""
    name = host_name(header)
    try:
        ipaddress.ip_address(name or "")
    except ValueError:
        return name == "localhost" or name in names
    return True
