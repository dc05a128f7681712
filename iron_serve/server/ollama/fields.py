"""The requests of POST /api/chat and /api/generate."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from iron_serve.chat.conversation import Conversation, Json, Message, Options, Part, Prompt
from iron_serve.errors import RequestError
from iron_serve.media.attachment import Attachment
from iron_serve.server.openai.chat import PastCall
from iron_serve.server.openai.fields import FunctionTool
from iron_serve.server.wire import (
    FAIL_FAST,
    MOST_MESSAGES,
    MOST_TOOLS,
    THINKING_BUDGETS,
    Effort,
    LogprobFields,
    SamplingFields,
    Stops,
    Wire,
    placed,
)


class WithImages(Wire):
    images: Annotated[list[str], FAIL_FAST] = []

    def parts(self, text: str, place: str) -> tuple[Part, ...]:
        return *(Attachment.from_text("image", image, at) for image, at in placed(self.images, place)), text


class ModelOptions(SamplingFields):
    not_offered = {"mirostat": (0,), "typical_p": (1,), "tfs_z": (1,)}

    num_predict: int = Field(-1, ge=-2)  # below 1, no limit
    stop: Stops = []


def _switch_as_effort(value: Any) -> Any:
    return ("high" if value else "none") if isinstance(value, bool) else value


def _word_as_schema(value: Any) -> Any:
    return {"type": "object"} if value == "json" else None if value == "" else value


class OllamaRequest(LogprobFields):
    model: str | None = None
    stream: bool = True
    format: Annotated[Json | None, BeforeValidator(_word_as_schema)] = None
    think: Annotated[Effort, BeforeValidator(_switch_as_effort)] = "none"
    options: ModelOptions = ModelOptions()

    def neutral_options(self) -> Options:
        return Options(
            self.options.sampling(),
            max_tokens=self.options.num_predict if self.options.num_predict > 0 else None,
            stop=tuple(self.options.stop),
            top_logprobs=self.alternatives(),
            schema=self.format,
            thinking_budget=THINKING_BUDGETS.get(self.think),
        )


class ChatMessage(WithImages):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    tool_calls: Annotated[list[PastCall], FAIL_FAST] = []
    tool_call_id: str = ""
    tool_name: str = ""

    def neutral(self, place: str) -> Message:
        calls = tuple(call.neutral() for call in self.tool_calls)
        parts = self.parts(self.content, f"{place}.images")
        return Message(self.role, parts, self.thinking, calls, self.tool_call_id, self.tool_name)


class ChatRequest(OllamaRequest):
    not_offered = {"template": ("",), "chat_template": (), "chat_template_kwargs": ({},)}

    messages: Annotated[list[ChatMessage], FAIL_FAST] = Field([], max_length=MOST_MESSAGES)
    tools: Annotated[list[FunctionTool], FAIL_FAST] = Field([], max_length=MOST_TOOLS)

    def neutral(self) -> Prompt | None:
        messages = [message.neutral(at) for message, at in placed(self.messages, "messages")]
        tools = tuple(tool.neutral() for tool in self.tools)
        return Conversation(messages, self.think != "none", tools=tools, continues=True) if messages else None


class GenerateRequest(OllamaRequest, WithImages):
    not_offered = {**ChatRequest.not_offered, "suffix": ("",), "context": ([],)}

    prompt: str = ""
    system: str = ""
    raw: bool = False

    def neutral(self) -> Prompt | None:
        if self.raw and self.images:
            raise RequestError("images cannot go with raw, since the chat template places them.", param="images")
        if self.raw or not (self.prompt or self.images):
            return self.prompt or None
        system = [Message("system", self.system)] if self.system else []
        return Conversation([*system, Message("user", self.parts(self.prompt, "images"))], self.think != "none")
