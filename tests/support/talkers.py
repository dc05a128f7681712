"""A service whose replies a test writes as text, for the chat page and the terminal chat."""

from iron_serve.chat.service import Service
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.engine import Engine
from iron_serve.weights.packed import load_weights
from tests.support.scripted import ScriptedModel, spelt


def scripted_service(folder, context=8192, **engine_options):
    weights = load_weights(folder, 8)
    engine = Engine(ScriptedModel(context=context), 10**6, **engine_options)
    return Service(["fake"], engine, Tokenizer(weights.tokenizer, weights.text.controls), weights.text)


def script(answer, thought=""):
    return ([100, *spelt(f"thought\n{thought}"), 101] if thought else []) + spelt(answer)


def endless(opening):
    tokens, [more] = spelt(opening), spelt(".")
    return lambda index: tokens[index] if index < len(tokens) else more


def prompt_text(tokens):
    """The text of a prompt, without its control tokens."""
    return bytes(32 if token == 494 else token - 238 for token in tokens if 238 <= token <= 494).decode()
