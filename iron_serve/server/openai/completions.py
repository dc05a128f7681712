"""POST /v1/completions"""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt, ValidationError, ValidatorFunctionWrapHandler, field_validator

from iron_serve.chat.conversation import Json, Prompt
from iron_serve.chat.events import Candidate, Delta
from iron_serve.errors import RequestError
from iron_serve.server.logprobs import token_text
from iron_serve.server.openai.fields import MOST_CHOICES, GenerationRequest
from iron_serve.server.openai.replies import Shape, reply
from iron_serve.server.transport import LoadedService
from iron_serve.server.wire import FAIL_FAST, MOST_LOGPROBS

TokenIds = Annotated[list[StrictInt], FAIL_FAST]

router = APIRouter()


class CompletionRequest(GenerationRequest):
    not_offered = {**GenerationRequest.not_offered, "tools": ([],), "tool_choice": ("none", "auto")}

    prompt: str | TokenIds | Annotated[list[str | TokenIds], FAIL_FAST]
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_message_for_all_forms(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("must be a string, a list of token ids, or a list of either") from None

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        prompts = [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt
        if len(prompts) * self.n > MOST_CHOICES:
            raise RequestError(f"Prompts times n is more than {MOST_CHOICES}.", param="prompt")
        return list(prompts)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request, service: LoadedService) -> Response:
    service.check_name(body.model)
    generation = await service.generate(body.prompts(), body.options(body.logprobs))
    return await reply(request, body, service.name, generation, SHAPE)


def _content(delta: Delta) -> Json:
    logprobs = {
        "tokens": [token_text(token.chosen) for token in delta.scored],
        "token_logprobs": [token.chosen.logprob for token in delta.scored],
        "top_logprobs": [_by_text(token.top) for token in delta.scored],
        "text_offset": [token.offset for token in delta.scored],
    }
    return {"text": delta.text, "logprobs": logprobs if delta.scored else None}


def _by_text(top: list[Candidate]) -> dict[str, float]:
    """A byte token can spell the same as an ordinary one. The likelier keeps the key."""
    entries: dict[str, float] = {}
    for candidate in top:
        entries.setdefault(token_text(candidate), candidate.logprob)
    return entries


SHAPE = Shape("cmpl", "text_completion", "text_completion", _content, _content)
