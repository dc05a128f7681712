"""Show a reply as it comes. The answer goes to standard output, and all else to standard error."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

from iron_serve.chat.events import Delta
from iron_serve.chat.markdown import PARSER, split_settled

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and line feed
LEAST_PAUSE = 0.08  # seconds between drawings
DRAWING_SHARE = 1 / 20  # of the time, since drawing holds the GIL against the engine


def harmless(text: str) -> str:
    """Return text that cannot command a terminal."""
    return CONTROLS.sub("\ufffd", text.replace("\r", ""))


def note(text: str, style: str = "dim", end: str = "\n") -> None:
    Console(stderr=True).out(harmless(text), style=style, end=end, highlight=False)


class ReplyDisplay:
    def __init__(self) -> None:
        self._answer: _Drawn | _Plain | None = None
        self._thinking = False

    def show(self, delta: Delta) -> None:
        if delta.reasoning:
            self._end_answer()
            self._thinking = True
            note(delta.reasoning, "dim italic", end="")
        if delta.text:
            self._end_thought()
            self._answer = self._answer or (_Drawn() if sys.stdout.isatty() else _Plain())
            self._answer.add(harmless(delta.text))

    def close(self) -> None:
        self._end_thought()
        self._end_answer()

    def _end_thought(self) -> None:
        if self._thinking:
            note("\n")
        self._thinking = False

    def _end_answer(self) -> None:
        if self._answer:
            self._answer.close()
        self._answer = None


class _Plain:
    """For a pipe or a file: the Markdown as the model wrote it."""

    def add(self, text: str) -> None:
        Console().out(text, end="", highlight=False)

    def close(self) -> None:
        self.add("\n")


class _Drawn:
    """Prints each block once it has settled, and redraws only the rest."""

    def __init__(self) -> None:
        self._console = Console()
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._rest, self._due = "", 0.0
        self._while_drawing = ExitStack()
        self._while_drawing.enter_context(_keys_unechoed())
        self._while_drawing.enter_context(self._live)

    def add(self, text: str) -> None:
        self._rest += text
        if (started := time.perf_counter()) < self._due:
            return
        settled, self._rest = split_settled(self._rest)
        fitting = self._lines(self._rest)[1 - self._console.height :]  # what scrolls off cannot be redrawn
        self._live.update(SegmentLines(fitting, new_lines=True), refresh=not settled)
        self._print(settled)
        self._due = started + max(LEAST_PAUSE, (time.perf_counter() - started) / DRAWING_SHARE)

    def close(self) -> None:
        self._live.update("")
        self._while_drawing.close()
        self._print(self._rest)

    def _print(self, text: str) -> None:
        if lines := self._lines(text):
            self._console.print(SegmentLines([*lines, []], new_lines=True))

    def _lines(self, text: str) -> list[list[Segment]]:
        markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)  # the terminal's colours; addresses in full
        markdown.parsed = PARSER.parse(text)  # rich's own parser would drop whatever looks like HTML
        lines = self._console.render_lines(markdown, pad=False)
        # Again, since Markdown can spell a control character as an entity.
        lines = [[segment._replace(text=harmless(segment.text)) for segment in line] for line in lines]
        filled = [index for index, line in enumerate(lines) if any(segment.text.strip() for segment in line)]
        return lines[filled[0] : filled[-1] + 1] if filled else []


@contextmanager
def _keys_unechoed() -> Iterator[None]:
    """An echoed key moves the cursor, and the next drawing would leave a stale line. Windows echoes only on a read."""
    with ExitStack() as stack:
        if sys.platform != "win32" and sys.stdin.isatty():
            import termios

            stack.callback(termios.tcsetattr, sys.stdin, termios.TCSANOW, termios.tcgetattr(sys.stdin))
            modes = termios.tcgetattr(sys.stdin)
            modes[3] &= ~termios.ECHO
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        yield
