"""A file that came with a request. It is only ever the request's own bytes: no URL or path is opened."""

import base64
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

from iron_serve.errors import RequestError

Kind = Literal["image", "audio"]

MOST_BYTES = 32 * 2**20
BUDGETS = {"auto": 280, "low": 70, "medium": 140, "high": 560, "original": 1120}  # an image's tokens, by `detail`


@dataclass(frozen=True)
class Attachment:
    kind: Kind
    data: bytes = field(repr=False)
    part: str  # where it is in the request, such as messages[0].content[1]
    detail: str = "auto"

    def __post_init__(self) -> None:
        if not self.data:
            raise self.refusal("is empty")
        if len(self.data) > MOST_BYTES:
            raise self.refusal(f"is larger than {MOST_BYTES >> 20} MiB")
        if self.detail not in BUDGETS:
            raise self.refusal(f"has an unknown detail. Choose from {', '.join(BUDGETS)}")

    @classmethod
    def from_text(cls, kind: Kind, text: str, part: str, detail: str | None = None) -> "Attachment":
        """Read base64, bare or in a data URL. The media type is ignored: clients often get it wrong."""
        header, comma, payload = text.strip().rpartition(",")
        if not (comma and header.lower().startswith("data:") and header.lower().endswith(";base64")):
            payload = text
        digits = "".join(unquote(payload).split()).rstrip("=").replace("-", "+").replace("_", "/")
        try:
            data = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        except ValueError:
            problem = "is not base64 or a base64 data URL. This server opens no URL or path: send the file's content"
            raise refusal(kind, part, problem) from None
        return cls(kind, data, part, detail or "auto")

    def refusal(self, problem: str, status: int = 400) -> RequestError:
        return refusal(self.kind, self.part, problem, status)


def refusal(kind: Kind, part: str, problem: str, status: int = 400) -> RequestError:
    return RequestError(f"The {kind} in {part} {problem}.", status=status, param=part)
