"""One conversation: what the user types, and the turns so far."""

import asyncio
import sys
from contextlib import closing, suppress

from iron_serve.chat.conversation import Conversation, Message, Options
from iron_serve.chat.generation import Generation
from iron_serve.chat.service import Service
from iron_serve.cli.terminal.display import ReplyDisplay, note
from iron_serve.errors import RequestError

FENCE = '"""'
HELP = f"""/think   turn reasoning on or off
/clear   start a new conversation
/exit    leave, as Ctrl-D does
{FENCE}      begin and end a message of several lines
Ctrl-C   stop a reply"""


class Session:
    def __init__(self, service: Service, options: Options, system: str) -> None:
        self._service, self._options, self._thinking = service, options, False
        self._opening = [Message("system", system)] if system else []
        self._turns: list[Message] = []
        self._runner = asyncio.Runner()  # which turns Ctrl-C into the cancellation of what it runs

    def close(self) -> None:
        self._service.engine.close()  # first, since it reports to the runner's loop
        self._runner.close()

    def set_thinking(self, thinking: bool) -> None:
        if thinking and not self._service.can_think:
            raise RequestError(f"{self._service.name} has no thinking mode.")
        self._thinking = thinking

    def converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history, where Python has it)

        note("Type a message, or /help.")
        while True:
            try:
                self._obey(_typed_message())
            except KeyboardInterrupt:
                note("")
            except (RequestError, UnicodeError) as error:
                full = getattr(error, "code", None) == "context_length_exceeded"
                note(f"{error} /clear starts a new conversation." if full else str(error), "red")
            except EOFError:
                return note("")

    def answer(self, text: str) -> None:
        self._runner.run(self._answer(Message("user", text)))

    def _obey(self, text: str) -> None:
        match text.strip():
            case "":
                pass
            case "/exit" | "/quit" | "/bye":
                raise EOFError
            case "/clear":
                self._turns = []
                note("This is a new conversation.")
            case "/think":
                self.set_thinking(not self._thinking)
                note(f"Thinking is {'on' if self._thinking else 'off'}.")
            case word if word == "/?" or (word.startswith("/") and word[1:].isalpha()):
                note(HELP)
            case _:
                self.answer(text)

    async def _answer(self, question: Message) -> None:
        conversation = Conversation([*self._opening, *self._turns, question], self._thinking)
        generation = await self._service.generate([conversation], self._options)
        said, ending = [], "Stopped"
        try:
            with closing(ReplyDisplay()) as display:
                async for delta in generation:
                    said.append(delta.text)
                    display.show(delta)
                    if delta.finish:
                        ending = "Reached the token limit" if delta.finish == "length" else ""
        finally:
            generation.cancel()
            if any(said):
                self._turns += [question, Message("assistant", "".join(said))]
            note(" · ".join(filter(None, [ending, *_rates(generation)])) + "\n")


def _typed_message() -> str:
    text = input("> " if sys.stdout.isatty() else "")
    text.encode()  # refuses bytes that the terminal's encoding could not read
    if not text.startswith(FENCE):
        return text
    lines = [text.removeprefix(FENCE)]
    while not lines[-1].endswith(FENCE):
        lines.append(input(". " if sys.stdout.isatty() else ""))
    return "\n".join(lines).removesuffix(FENCE).strip("\n")


def _rates(generation: Generation) -> list[str]:
    tokens, cached = generation.completion_tokens, generation.cached_tokens
    if not tokens:
        return []
    return [
        f"{generation.decode_rate:.1f} tok/s" if tokens > 1 else "",
        f"{tokens} token{'s' * (tokens > 1)}",
        f"first after {generation.first_token_at - generation.started:.2f} s",
        f"prompt {generation.prompt_tokens}" + (f" ({cached} cached)" if cached else ""),
    ]
