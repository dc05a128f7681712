"""POST /v1/audio/transcriptions"""

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import Field

from iron_serve.chat.conversation import Conversation, Json, Message, Options
from iron_serve.chat.generation import Generation
from iron_serve.media.attachment import Attachment
from iron_serve.server import transport
from iron_serve.server.openai.replies import stream
from iron_serve.server.transport import LoadedService
from iron_serve.server.wire import SamplingFields

MOST_WINDOW_TOKENS = 1024  # several times what anyone says in 30 s; it ends a reply that loops

router = APIRouter()


class TranscriptionRequest(SamplingFields):
    not_offered = dict.fromkeys(("include[]", "timestamp_granularities[]", "known_speaker_names[]"), ())

    file: UploadFile
    model: str | None = None
    language: str = Field("", max_length=64)
    prompt: str = ""
    response_format: Literal["json", "text"] = "json"
    stream: bool = False

    def instruction(self) -> str:
        sentences = (
            "Transcribe the following speech in its original language. Write only the transcription, on one line.",
            self.language and f"The language is: {self.language}",
            self.prompt and f"Use this only as a guide to spelling and style: {self.prompt}",
        )
        return "\n".join(filter(None, sentences))


class Transcript:
    """The replies to a recording's windows, as one text."""

    def __init__(self, request: Request, first: Generation, rest: AsyncIterator[Generation]) -> None:
        self._request, self._first, self._rest = request, first, rest
        self.text, self._read, self._written = "", 0, 0

    async def pieces(self) -> AsyncIterator[str | None]:
        """Yield the text as it grows, and None for each pause."""
        generation: Generation | None = self._first
        while generation:
            transport.cancel_on_disconnect(self._request, generation)
            gap, reply, shown = " " if self.text else "", "", ""
            async for delta in transport.with_pauses(generation):
                reply += delta.text if delta else ""
                piece = (gap + reply.lstrip()).rstrip().removeprefix(shown)
                shown += piece
                if piece or delta is None:
                    yield piece or None
            self.text += shown
            self._read += generation.prompt_tokens
            self._written += generation.completion_tokens
            generation = await anext(self._rest, None)

    def whole(self) -> Json:
        counts = {"input_tokens": self._read, "output_tokens": self._written}
        return {"text": self.text, "usage": {"type": "tokens", **counts, "total_tokens": sum(counts.values())}}


@router.post("/v1/audio/transcriptions")
async def transcriptions(
    body: Annotated[TranscriptionRequest, Form()], request: Request, service: LoadedService
) -> Response:
    service.check_name(body.model)
    message = Message("user", (body.instruction(), Attachment("audio", await body.file.read(), "file")))
    options = Options({"temperature": 0} | body.sampling(), max_tokens=MOST_WINDOW_TOKENS)
    generations = service.generate_by_window(Conversation([message]), options)
    transcript = Transcript(request, await anext(generations), generations)  # so a refusal precedes the headers
    if body.stream:
        return stream(_events(transcript))
    async for _ in transcript.pieces():
        pass
    if body.response_format == "text":
        return PlainTextResponse(transcript.text + "\n")
    return transport.json_response(transcript.whole())


async def _events(transcript: Transcript) -> AsyncIterator[str]:
    async for piece in transcript.pieces():
        yield transport.sse({"type": "transcript.text.delta", "delta": piece}) if piece else transport.SSE_COMMENT
    yield transport.sse({"type": "transcript.text.done"} | transcript.whole())
