"""One way to put a question to each protocol. The vendors' own SDKs read the replies and gather the streams."""

import json
from dataclasses import dataclass, field

import anthropic
import ollama
import openai


@dataclass
class Reply:
    text: str
    reasoning: str
    calls: list  # of a name and its arguments; those of a call that is shown as cut short are None
    finish: str  # as OpenAI's chat says it
    tokens: tuple  # in the prompt, and in the reply
    cached: int = field(compare=False)
    ids: list = field(compare=False)
    history: list = field(compare=False)  # what a client would send back


def present(**fields):
    return {key: value for key, value in fields.items() if value is not None}


def loaded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


class Protocol:
    """`body` takes tools as a mapping of names to schemas, and a `choice` of "none", "required" or a name."""

    def __init__(self, server, model="fake"):
        self.server, self.model = server, model

    def ask(self, messages="hi", stream=False, **question):
        return self.send(self.request(messages, **question), stream)

    def both_ways(self, messages="hi", **question):
        plain, streamed = self.ask(messages, False, **question), self.ask(messages, True, **question)
        assert plain == streamed
        return streamed

    def post(self, messages="hi", extra=None, **question):
        return self.server.http.post(self.path, json=self.request(messages, **question) | (extra or {}))

    def request(self, messages, **question):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return {"model": self.model} | self.body(messages, **question)


class Chat(Protocol):
    path, error = "/v1/chat/completions", openai.APIError

    def body(self, messages, tools=None, choice=None, parallel=None, think=False, schema=None, limit=None, stop=None):
        named = choice not in (None, "none", "required")
        return present(
            messages=messages,
            tools=tools and [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in tools.items()],
            tool_choice={"type": "function", "function": {"name": choice}} if named else choice,
            parallel_tool_calls=parallel,
            reasoning_effort="high" if think else None,
            response_format=schema and {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
            max_completion_tokens=limit,
            stop=stop,
        )

    def send(self, body, stream):
        completions = self.server.sdk.chat.completions
        if stream:
            with completions.stream(**body, stream_options={"include_usage": True}) as events:
                whole = events.until_done().current_completion_snapshot
        else:
            whole = completions.create(**body)
        [choice], usage = whole.choices, whole.usage
        message, calls = choice.message, choice.message.tool_calls or []
        return Reply(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(call.function.name, loaded(call.function.arguments)) for call in calls],
            choice.finish_reason,
            (usage.prompt_tokens, usage.completion_tokens),
            usage.prompt_tokens_details.cached_tokens,
            [call.id for call in calls],
            [message.model_dump(exclude_none=True)],
        )

    def results(self, reply, texts):
        return [{"role": "tool", "tool_call_id": i, "content": t} for i, t in zip(reply.ids, texts, strict=True)]

    def message(self, error):
        return error["error"]["message"]


class Responses(Chat):
    path = "/v1/responses"

    def body(self, messages, tools=None, choice=None, parallel=None, think=False, schema=None, limit=None):
        return present(
            input=messages,
            tools=tools and [{"type": "function", "name": name, "parameters": s} for name, s in tools.items()],
            tool_choice=choice if choice in (None, "none", "required") else {"type": "function", "name": choice},
            parallel_tool_calls=parallel,
            reasoning={"effort": "high"} if think else None,
            text=schema and {"format": {"type": "json_schema", "name": "s", "schema": schema}},
            max_output_tokens=limit,
        )

    def send(self, body, stream):
        if stream:
            with self.server.sdk.responses.stream(**body) as source:
                events = list(source)
            whole = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            for index, item in enumerate(whole.output):
                deltas = [e.delta for e in events if e.type.endswith(".delta") and e.output_index == index]
                assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
        else:
            whole = self.server.sdk.responses.create(**body)
        calls, usage = [item for item in whole.output if item.type == "function_call"], whole.usage
        return Reply(
            whole.output_text,
            "".join(item.content[0].text for item in whole.output if item.type == "reasoning"),
            [(call.name, json.loads(call.arguments) if call.status == "completed" else None) for call in calls],
            {"incomplete": "length", "completed": "tool_calls" if calls else "stop"}[whole.status],
            (usage.input_tokens, usage.output_tokens),
            usage.input_tokens_details.cached_tokens,
            [call.call_id for call in calls],
            [item.model_dump(exclude_none=True, warnings=False) for item in whole.output],
        )

    def results(self, reply, texts):
        pairs = zip(reply.ids, texts, strict=True)
        return [{"type": "function_call_output", "call_id": id_, "output": text} for id_, text in pairs]


class Messages(Protocol):
    path, error = "/v1/messages", anthropic.APIError

    @property
    def sdk(self):
        return anthropic.Anthropic(
            base_url=self.server.url, api_key="none", max_retries=0, http_client=self.server.http
        )

    def body(self, messages, tools=None, choice=None, parallel=True, think=False, schema=None, limit=4000, stop=None):
        kind = {None: "auto", "none": "none", "required": "any"}.get(choice, "tool")
        return present(
            messages=messages,
            tools=tools and [{"name": name, "input_schema": shape} for name, shape in tools.items()],
            tool_choice=present(type=kind, name=choice, disable_parallel_tool_use=not parallel),
            thinking={"type": "adaptive"} if think else None,
            output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
            max_tokens=limit,
            stop_sequences=stop,
        )

    def send(self, body, stream):
        if stream:
            with self.sdk.messages.stream(**body) as events:
                whole = events.get_final_message()
        else:
            whole = self.sdk.messages.create(**body)
        calls, usage = [block for block in whole.content if block.type == "tool_use"], whole.usage
        return Reply(
            "".join(block.text for block in whole.content if block.type == "text"),
            "".join(block.thinking for block in whole.content if block.type == "thinking" and block.signature),
            [(call.name, call.input) for call in calls],
            {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}[
                whole.stop_reason
            ],
            (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens),
            usage.cache_read_input_tokens,
            [call.id for call in calls],
            [{"role": "assistant", "content": whole.content}],
        )

    def results(self, reply, texts):
        pairs = zip(reply.ids, texts, strict=True)
        return [
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in pairs]}
        ]

    def message(self, error):
        assert error["type"] == "error"
        assert error["error"]["type"].endswith(("_error", "too_large"))
        return error["error"]["message"]


class Ollama(Protocol):
    path, error = "/api/chat", ollama.ResponseError

    @property
    def sdk(self):
        if not hasattr(self.server, "ollama"):
            self.server.ollama = ollama.Client(self.server.url, trust_env=False)
        return self.server.ollama

    def body(self, messages, tools=None, think=False, schema=None, limit=None, stop=None):
        return present(
            messages=messages,
            tools=tools and [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in tools.items()],
            think=think,
            format=schema,
            options=present(num_predict=limit, stop=stop),
            stream=False,
        )

    def send(self, body, stream):
        answer = self.sdk.chat(**body | {"stream": stream})
        chunks = list(answer) if stream else [answer]
        assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        text, thinking = (
            "".join(getattr(chunk.message, key) or "" for chunk in chunks) for key in ("content", "thinking")
        )
        calls, last = [call for chunk in chunks for call in chunk.message.tool_calls or []], chunks[-1]
        return Reply(
            text,
            thinking,
            [(call.function.name, call.function.arguments) for call in calls],
            "tool_calls" if calls and last.done_reason == "stop" else last.done_reason,
            (last.prompt_eval_count, last.eval_count),
            None,  # the SDK drops that field, and calls' ids
            list(range(len(calls))),
            [{"role": "assistant", "content": text, "thinking": thinking, "tool_calls": calls}],
        )

    def results(self, reply, texts):
        return [{"role": "tool", "tool_name": c[0], "content": t} for c, t in zip(reply.calls, texts, strict=True)]

    def message(self, error):
        return error["error"]


PROTOCOLS = [Chat, Responses, Messages, Ollama]
