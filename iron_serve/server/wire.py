"""What the protocols' request models are built from."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from iron_serve.engine.sampling import Sampling
from iron_serve.errors import RequestError

log = logging.getLogger(__name__)

MOST_MESSAGES = 8192
MOST_TOOLS = 1024
MOST_LOGPROBS = 20
MOST_STOPS = 64
LONGEST_STOP = 1024
FAIL_FAST = Field(fail_fast=True)  # or a long list of bad items makes an error for each

NotOffered = Mapping[str, tuple[Any, ...]]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
THINKING_BUDGETS: dict[Effort | None, int] = {"minimal": 256, "low": 1024, "medium": 4096}  # higher ones have none


def one_or_many(wrap: Callable[[str], Any] = str) -> BeforeValidator:
    """Accept a bare string where a list is meant."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value)


def only(*kinds: str) -> AfterValidator:
    """Refuse any other type of part by its name, so that nothing is dropped in silence."""

    def check(kind: str) -> str:
        if kind not in kinds:
            raise ValueError(f"the type {kind[:50]!r} is not supported, only {', '.join(kinds)}")
        return kind

    return AfterValidator(check)


def placed[T](items: Iterable[T], name: str) -> Iterator[tuple[T, str]]:
    """Pair each item with its place in the request, such as messages[2], by which an error names it."""
    return ((item, f"{name}[{index}]") for index, item in enumerate(items))


def log_skipped(kinds: list[str]) -> None:
    if kinds:
        log.info("Skipping tools that only their vendor can run: %.200r", kinds)


Stops = Annotated[
    list[Annotated[str, Field(max_length=LONGEST_STOP)]], Field(max_length=MOST_STOPS), FAIL_FAST, one_or_many()
]
TEXT_AS_PART = one_or_many(lambda text: {"type": "text", "text": text})


class Wire(BaseModel):
    """Null means unset, and unknown fields are tolerated."""

    model_config = ConfigDict(allow_inf_nan=False)

    # Fields that would change the answer but are not offered, with the values at which they would not.
    not_offered: ClassVar[NotOffered] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_what_is_not_offered(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, harmless in cls.not_offered.items():
            if data.get(name) not in (None, *harmless):
                raise RequestError(f"{name} is not supported. Leave it out.", code="unsupported_parameter", param=name)
        return {key: value for key, value in data.items() if value is not None}

    def required(self, name: str, when: bool) -> Self:
        """For validators. Text under a misspelt key would otherwise be dropped as an unknown field."""
        if when and name not in self.model_fields_set:
            raise ValueError(f"{name} is required")
        return self


class SamplingFields(Wire):
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)

    def sampling(self) -> dict[str, Any]:
        sampling = self.model_dump(include={field.name for field in fields(Sampling)}, exclude_none=True)
        if self.seed == -1:  # apps written for llama.cpp or Ollama send -1 for "none"
            del sampling["seed"]
        return sampling


class LogprobFields(Wire):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    def alternatives(self) -> int | None:
        """Return how many to give beside each token's log-probability, or None for none at all."""
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class Thinking(Wire):
    """Anthropic's field, which several clients also send to OpenAI's endpoint."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: int | None = Field(None, ge=0)
