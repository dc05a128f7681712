"""A loaded model, as the wire protocols see it: prompts go in and a Generation comes out."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Collection
from functools import partial
from itertools import dropwhile
from typing import NamedTuple

from iron_serve.chat.conversation import Conversation, Options, Prompt
from iron_serve.chat.generation import Generation
from iron_serve.chat.planning import Planner
from iron_serve.chat.reader import ReplyReader
from iron_serve.chat.template import ChatTemplate
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.engine import Engine
from iron_serve.engine.sampling import Sampler, Sampling
from iron_serve.engine.sequence import Media, Sequence
from iron_serve.errors import RequestError
from iron_serve.media.attachment import Kind
from iron_serve.media.prompt import Item, splice
from iron_serve.media.towers import Towers
from iron_serve.weights.config import TextConfig


class Encoded(NamedTuple):
    tokens: list[int]
    media: tuple[Media, ...] = ()


class Service:
    def __init__(
        self, names: list[str], engine: Engine, tokenizer: Tokenizer, text: TextConfig, towers: Towers | None = None
    ) -> None:
        """Requests may use any of the names. The first is the one listed."""
        self.name, self.engine, self.context = names[0], engine, engine.model.context
        self._names, self._tokenizer, self._text, self._towers = names, tokenizer, text, towers
        self._template = ChatTemplate(text, tokenizer)
        self.can_call_tools = self._template.carries_tools
        self._planner = Planner(tokenizer, engine.model.vocabulary, text.stop_ids, self.can_call_tools)
        self.can_think = self._planner.can_think

    def warm_up(self) -> None:
        """Prepare, in the background, what the first request with tools or a schema would wait for."""
        threading.Thread(target=self._planner.warm_up, name="warm-up", daemon=False).start()

    def check_name(self, name: str | None) -> None:
        if name and {name, name.removesuffix(":latest")}.isdisjoint(self._names):  # Ollama's clients add that tag
            message = f"The model {name[:200]!r} is not served here. This server has {self.name!r}. See --alias."
            raise RequestError(message, status=404, code="model_not_found", param="model")

    def takes(self, kind: Kind) -> bool:
        return self._towers is not None and self._towers.offers(kind)

    async def generate(self, prompts: list[Prompt], options: Options) -> Generation:
        """Validate and queue `options.choices` replies to each prompt."""
        encoded = await asyncio.to_thread(lambda: [self._encode(p, self._files(p, self.context)) for p in prompts])
        return await self._queue(list(zip(prompts, encoded, strict=True)), options)

    async def generate_by_window(self, conversation: Conversation, options: Options) -> AsyncIterator[Generation]:
        """Ask about each window of the conversation's one recording. Read each reply before taking the next."""
        windows = deque((await asyncio.to_thread(self._files, conversation))[0])
        while windows:
            encoded = await asyncio.to_thread(self._encode, conversation, [[windows.popleft()]])
            yield (generation := await self._queue([(conversation, encoded)], options))
            for sequence in generation.sequences:  # it lives as long as the request, and these take 5 MB
                sequence.media, sequence.soft = (), {}

    async def count(self, prompt: Prompt) -> int:
        """Count a prompt's tokens, even if they would not fit."""
        return len((await asyncio.to_thread(lambda: self._encode(prompt, self._files(prompt)))).tokens)

    async def _queue(self, prompts: list[tuple[Prompt, Encoded]], options: Options) -> Generation:
        sampling = Sampling(**{**self._text.sampling.model_dump(exclude_none=True), **options.sampling})
        self._check_ids(sampling.logit_bias.keys(), "logit_bias")
        for prompt, encoded in prompts:
            self._check_length(encoded.tokens, _param(prompt))
        plans = await asyncio.to_thread(lambda: [self._planner.plan(p, e.tokens, options) for p, e in prompts])
        stop_ids = frozenset() if options.ignore_eos else self._text.stop_ids
        generation = Generation(sum(len(encoded.tokens) for _, encoded in prompts), options.choices)
        for (_, (tokens, media)), plan in zip(prompts, plans, strict=True):
            limit = min(self.context, len(tokens) + (options.max_tokens or self.context))
            for choice, (guide, parser) in enumerate(plan):
                reader = ReplyReader(len(generation.sequences), self._tokenizer, options, parser)
                sampler = Sampler(sampling, choice, tokens)
                make = partial(Sequence, list(tokens), limit, stop_ids, sampler, options.top_logprobs)
                generation.add(reader, partial(make, guide=guide, media=media))
        self.engine.submit(generation.sequences)
        return generation

    def _files(self, prompt: Prompt, most_tokens: int | None = None) -> list[list[Item]]:
        attachments = self._template.attachments(prompt) if isinstance(prompt, Conversation) else []
        if attachments and self._towers is None:
            raise attachments[0].refusal("cannot be used: this model takes only text")
        return self._towers.prepare(attachments, most_tokens) if self._towers else []

    def _encode(self, prompt: Prompt, files: list[list[Item]]) -> Encoded:
        tokens = self._tokens(prompt)
        self._check_ids(tokens, _param(prompt))
        return Encoded(*splice(tokens, files, self._tokenizer.controls.get)) if files else Encoded(tokens)

    def _check_length(self, tokens: list[int], param: str) -> None:
        if not tokens:
            raise RequestError("The prompt is empty.", param=param)
        if len(tokens) >= self.context:
            raise RequestError(
                f"This model's maximum context length is {self.context} tokens, but the prompt has {len(tokens)}, "
                "which leaves none for a reply.",
                code="context_length_exceeded",
                param=param,
            )

    def _tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, Conversation):
            tokens = self._template.encode(prompt)
        else:
            tokens = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        first = self._text.first_id
        return tokens if first is None else [first, *dropwhile(lambda token: token == first, tokens)]

    def _check_ids(self, ids: Collection[int], param: str) -> None:
        size = self.engine.model.vocabulary
        if (bad := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise RequestError(f"{param} has the token id {bad}, outside this model's 0 to {size - 1}.", param=param)


def _param(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Conversation) else "prompt"
