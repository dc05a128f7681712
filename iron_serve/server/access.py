"""Who may call the server."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from iron_serve.errors import RequestError

LOOPBACK = r"(?i:localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
LOOPBACK_ORIGIN = rf"[a-z][a-z0-9+.-]*://{LOOPBACK}"
_ADDRESS = re.compile(r"localhost|[\d.]+|\[[\da-f:.]+\]")
_OPEN_PATH = re.compile(r"/|/health|/page/static/[\w.-]+")  # the page must load before it can ask for the key


@dataclass(frozen=True)
class Access:
    origins: tuple[str, ...] = ()  # besides pages on this machine, and the server's own
    hosts: tuple[str, ...] = ()  # names, besides localhost; "*" here or in origins allows all
    key: str | None = field(default=None, repr=False)

    def check_place(self, host: str | None, origin: str | None) -> None:
        """A page that rebinds its own DNS name to this machine gives itself away only by its Host. It has no key."""
        name = re.sub(r":\d+$", "", (host or "localhost").lower())
        if not (self.key or _ADDRESS.fullmatch(name) or name in self.hosts or "*" in self.hosts):
            message = f"The host {host!r} is not allowed. See --allow-host."
            raise RequestError(message, status=403, code="host_not_allowed")
        if not origin or origin.partition("://")[2] == host or re.fullmatch(LOOPBACK_ORIGIN, origin):
            return
        if origin not in self.origins and "*" not in self.origins:
            message = f"The origin {origin!r} is not allowed. See --allow-origin."
            raise RequestError(message, status=403, code="origin_not_allowed")

    def check_key(self, path: str, headers: Mapping[str, str]) -> None:
        if not self.key or _OPEN_PATH.fullmatch(path):
            return
        offered = re.sub(r"(?i)^bearer +", "", headers.get("authorization", "")), headers.get("x-api-key", "")
        if not any(hmac.compare_digest(key.encode(), self.key.encode()) for key in offered):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY', or in x-api-key."
            raise RequestError(message, status=401, code="invalid_api_key")
