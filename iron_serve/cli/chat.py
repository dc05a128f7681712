"""Chat with a model in the terminal, or have it answer what is piped in."""

import argparse
import sys
from io import TextIOWrapper
from typing import cast

from iron_serve.cli.options import add_engine_settings, add_model_settings, between, settings
from iron_serve.errors import RequestError, StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_settings(parser)
    add_engine_settings(parser)
    add = parser.add_argument
    add("--system", default="", metavar="TEXT", help="instructions for the whole chat")
    add("--think", action="store_true", help="reason before each answer")
    add(
        "--temperature", type=temperature, metavar="T", help="0 always takes the likeliest token (default: the model's)"
    )
    add("--max-tokens", type=between(1, 2**24), metavar="N", help="in each reply (default: until the context is full)")


def run(arguments: argparse.Namespace) -> None:
    from contextlib import closing

    from iron_serve.chat.conversation import Options
    from iron_serve.cli.terminal.session import Session
    from iron_serve.loading import load_service

    cast(TextIOWrapper, sys.stdout).reconfigure(errors="replace")  # not every terminal has every character
    piped = None if sys.stdin.isatty() else _piped_message()
    sampling = {} if arguments.temperature is None else {"temperature": arguments.temperature}
    options = Options(sampling, max_tokens=arguments.max_tokens)
    service = load_service(settings(arguments))
    try:
        with closing(Session(service, options, arguments.system)) as session:
            session.set_thinking(arguments.think)
            session.answer(piped) if piped else session.converse()
    except RequestError as error:
        raise StartupError(str(error)) from error


def temperature(text: str) -> float:
    if not 0 <= float(text) <= 100:
        raise argparse.ArgumentTypeError("must be from 0 to 100")
    return float(text)


def _piped_message() -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip()
    except UnicodeDecodeError as error:
        raise StartupError(f"the input is not UTF-8 text: {error.reason} at byte {error.start}") from error
    if not text:
        raise StartupError("the input is empty")
    return text
