"""Cut streamed text at a stop string."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on, holding back only what may yet turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped: str | None = None  # the stop string, once one is found

    def feed(self, text: str, last: bool = False) -> str:
        text = self._held + text
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start = min(found)  # the first to be completed, however the text was split
            self.stopped, self._held = text[start:end], ""
            return text[:start]
        cut = len(text) if last else min((_open_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]


def _open_match(text: str, stop: str) -> int:
    """Return where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
