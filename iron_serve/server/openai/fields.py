"""The request fields that OpenAI's endpoints share."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field

from iron_serve.chat.conversation import Json, Options, Tool, ToolChoice
from iron_serve.errors import RequestError
from iron_serve.server.wire import FAIL_FAST, Effort, SamplingFields, Stops, Wire, only

MOST_CHOICES = 64


class Format(Wire):
    """Chat nests the schema one level deeper than Responses does."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    shape: Json | None = Field(None, validation_alias=AliasChoices(AliasPath("json_schema", "schema"), "schema"))

    def neutral(self) -> Json | None:
        if self.type == "json_schema" and self.shape is None:
            raise RequestError("A format of type json_schema needs a schema.", param="response_format")
        return None if self.type == "text" else {"type": "object"} if self.shape is None else self.shape


class Function(Wire):
    name: str
    description: str = ""
    parameters: Json = {}


class FunctionTool(Wire):
    type: Annotated[str, only("function")] = "function"
    function: Function

    def neutral(self) -> Tool:
        return Tool(self.function.name, self.function.description, self.function.parameters)


class Named(Wire):
    name: str = Field("", validation_alias=AliasChoices(AliasPath("function", "name"), "name"))
    namespace: str = ""

    @property
    def full_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class Choice(Named):
    """`tool_choice`, as either chat or Responses spells it."""

    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "auto"
    mode: Literal["auto", "required"] = Field(
        "auto", validation_alias=AliasChoices(AliasPath("allowed_tools", "mode"), "mode")
    )
    tools: Annotated[list[Named], FAIL_FAST] = Field(
        [], validation_alias=AliasChoices(AliasPath("allowed_tools", "tools"), "tools")
    )

    def neutral(self, parallel: bool) -> ToolChoice:
        match self.type:
            case "function" | "custom":
                return ToolChoice("required", (self.full_name,), parallel=False)
            case "allowed_tools":
                return ToolChoice(self.mode, tuple(tool.full_name for tool in self.tools if tool.name), parallel)
            case mode:
                return ToolChoice(mode, None, parallel)


def _word_as_type(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


ChoiceOrWord = Annotated[Choice, BeforeValidator(_word_as_type)]


class Reasoning(Wire):
    effort: Effort | None = None


class StreamOptions(Wire):
    include_usage: bool = False


class GenerationRequest(SamplingFields):
    """Chat and plain completions."""

    not_offered = {
        **dict.fromkeys(("functions", "stop_token_ids", "bad_words", "allowed_token_ids", "documents"), ([],)),
        **dict.fromkeys(("chat_template", "audio", "web_search_options", "json_schema", "structured_outputs"), ()),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens"), ()),
        **dict.fromkeys(("suffix", "grammar"), ("",)),
        **dict.fromkeys(("echo", "continue_final_message", "include_stop_str_in_output", "use_beam_search"), (False,)),
        **dict.fromkeys(("min_tokens", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
        **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
        **dict.fromkeys(("best_of", "typical_p", "tfs_z"), (1,)),
        "function_call": ("none", "auto"),
        "top_a": (0,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    stop: Stops = []
    ignore_eos: bool = False
    response_format: Format = Format()

    def options(self, top_logprobs: int | None) -> Options:
        if self.max_tokens == 0:
            raise RequestError("max_tokens must be at least 1.", param="max_tokens")
        max_tokens = None if self.max_tokens == -1 else self.max_tokens  # as apps written for llama.cpp say "none"
        schema = self.response_format.neutral()
        return Options(
            self.sampling(), self.n, max_tokens, tuple(self.stop), self.ignore_eos, top_logprobs, schema=schema
        )
