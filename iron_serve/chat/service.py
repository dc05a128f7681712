"""A loaded model, as the wire protocols see it: prompts go in and a Generation comes out."""

import asyncio
from collections.abc import Collection
from functools import partial
from itertools import dropwhile

from iron_serve.chat.conversation import Conversation, Options, Prompt
from iron_serve.chat.generation import Generation
from iron_serve.chat.planning import Planner
from iron_serve.chat.reader import ReplyReader
from iron_serve.chat.template import ChatTemplate
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.engine import Engine
from iron_serve.engine.sampling import Sampler, Sampling
from iron_serve.engine.sequence import Sequence
from iron_serve.errors import RequestError
from iron_serve.weights.config import TextConfig


class Service:
    def __init__(self, names: list[str], engine: Engine, tokenizer: Tokenizer, text: TextConfig) -> None:
        """Requests may use any of the names. The first is the one listed."""
        self.name, self.engine, self.context = names[0], engine, engine.model.context
        self._names, self._tokenizer, self._text = names, tokenizer, text
        self._template = ChatTemplate(text, tokenizer)
        self.can_call_tools = self._template.carries_tools
        self._planner = Planner(tokenizer, engine.model.vocabulary, text.stop_ids, self.can_call_tools)
        self.can_think = self._planner.can_think

    def check_name(self, name: str | None) -> None:
        if name and {name, name.removesuffix(":latest")}.isdisjoint(self._names):  # Ollama's clients add that tag
            message = f"The model {name[:200]!r} is not served here. This server has {self.name!r}. See --alias."
            raise RequestError(message, status=404, code="model_not_found", param="model")

    async def generate(self, prompts: list[Prompt], options: Options) -> Generation:
        """Validate and queue `options.choices` replies to each prompt."""
        sampling = Sampling(**{**self._text.sampling.model_dump(exclude_none=True), **options.sampling})
        self._check_ids(sampling.logit_bias.keys(), "logit_bias")
        encoded = await asyncio.to_thread(lambda: [self.encode(prompt) for prompt in prompts])
        pairs = list(zip(prompts, encoded, strict=True))
        plans = await asyncio.to_thread(lambda: [self._planner.plan(*pair, options) for pair in pairs])
        stop_ids = frozenset() if options.ignore_eos else self._text.stop_ids
        generation = Generation(sum(map(len, encoded)), options.choices)
        for tokens, plan in zip(encoded, plans, strict=True):
            limit = min(self.context, len(tokens) + (options.max_tokens or self.context))
            for choice, (guide, parser) in enumerate(plan):
                reader = ReplyReader(len(generation.sequences), self._tokenizer, options, parser)
                sampler = Sampler(sampling, choice, tokens)
                make = partial(Sequence, list(tokens), limit, stop_ids, sampler, options.top_logprobs, guide=guide)
                generation.add(reader, make)
        self.engine.submit(generation.sequences)
        return generation

    async def count(self, prompt: Prompt) -> int:
        """Count a prompt's tokens, even if they would not fit."""
        return len(await asyncio.to_thread(self._tokens, prompt))

    def encode(self, prompt: Prompt) -> list[int]:
        tokens, param = self._tokens(prompt), "messages" if isinstance(prompt, Conversation) else "prompt"
        if not tokens:
            raise RequestError("The prompt is empty.", param=param)
        if len(tokens) >= self.context:
            raise RequestError(
                f"This model's maximum context length is {self.context} tokens, but the prompt has {len(tokens)}, "
                "which leaves none for a reply.",
                code="context_length_exceeded",
                param=param,
            )
        self._check_ids(tokens, param)
        return tokens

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
