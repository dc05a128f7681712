"""What the user chooses about the model and how it runs. None leaves a choice to the model or the machine."""

from collections.abc import Sequence
from dataclasses import dataclass

DEFAULT_CONTEXT = 32768


@dataclass(frozen=True)
class Settings:
    model: str = "gemma4"
    aliases: Sequence[str] = ()
    device: str = "auto"
    threads: int | None = None
    context: int | None = None
    bits: int = 8
    cache_size: int | None = None  # bytes
    idle_unload: float | None = None  # seconds
    draft: str = "lookup"
