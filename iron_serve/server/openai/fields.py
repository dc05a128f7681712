"""The request fields that chat and plain completions share."""

from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from iron_serve.chat.conversation import Options
from iron_serve.engine.sampling import Sampling
from iron_serve.errors import RequestError

MOST_CHOICES = 64
MOST_LOGPROBS = 20
MOST_STOPS = 64
LONGEST_STOP = 1024
FAIL_FAST = Field(fail_fast=True)  # or a long list of bad items makes an error for each

# Fields of OpenAI's API, and of other servers', that would change the answer, with the values at which they do not.
NOT_OFFERED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "stop_token_ids", "bad_words", "allowed_token_ids", "documents"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("chat_template", "audio", "web_search_options", "json_schema", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("prompt_logprobs", "thinking_budget", "thinking_budget_tokens"), ()),
    **dict.fromkeys(("suffix", "grammar"), ("",)),
    **dict.fromkeys(("echo", "continue_final_message", "include_stop_str_in_output", "use_beam_search"), (False,)),
    **dict.fromkeys(("min_tokens", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("best_of", "typical_p", "tfs_z"), (1,)),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


def one_or_many(wrap: Callable[[str], Any] = str) -> BeforeValidator:
    """Accept a bare string where a list is meant."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value)


class Wire(BaseModel):
    """Null means unset, and unknown fields are tolerated."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(Wire):
    include_usage: bool = False


class GenerationRequest(Wire):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    stop: Annotated[
        list[Annotated[str, Field(max_length=LONGEST_STOP)]], Field(max_length=MOST_STOPS), FAIL_FAST, one_or_many()
    ] = []
    ignore_eos: bool = False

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

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_offered(cls, data: Any) -> Any:
        for name, harmless in NOT_OFFERED.items():
            if isinstance(data, dict) and data.get(name) not in (None, *harmless):
                raise RequestError(f"{name} is not supported. Leave it out.", code="unsupported_parameter", param=name)
        return data

    def options(self, top_logprobs: int | None) -> Options:
        if self.max_tokens == 0:
            raise RequestError("max_tokens must be at least 1.", param="max_tokens")
        sampling = self.model_dump(include={field.name for field in fields(Sampling)}, exclude_none=True)
        if self.seed == -1:  # apps written for llama.cpp send -1 for "none", here and in max_tokens
            del sampling["seed"]
        max_tokens = None if self.max_tokens == -1 else self.max_tokens
        return Options(sampling, self.n, max_tokens, tuple(self.stop), self.ignore_eos, top_logprobs)
