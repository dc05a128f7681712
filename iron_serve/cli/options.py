"""The flags that say which model to load, and how."""

import argparse
from collections.abc import Callable
from dataclasses import fields

from iron_serve.operators import DEVICES
from iron_serve.settings import Settings


def add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        metavar="M",
        help="gemma4 (the default), gemma4:e2b, gemma4:e4b, a Hub repository, a folder or a .gguf file",
    )
    add("--device", choices=DEVICES, help="where the model runs (default: auto)")
    add("--threads", type=between(1, 1024), metavar="N", help="(default: one for each physical core)")
    add(
        "--context",
        type=between(2, 2**24),
        metavar="N",
        help="most tokens in a prompt and its reply (default: 32768, or the model's limit if less)",
    )
    add(
        "--bits",
        type=int,
        choices=(4, 8, 16),
        help="for weights that are not Q4_0, Q4_1, Q6_K or Q8_0 already (default: 8)",
    )


def settings(arguments: argparse.Namespace) -> Settings:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Settings)}
    return Settings(**{name: value for name, value in given.items() if value is not None})


def between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return number
