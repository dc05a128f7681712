"""The flags that say which model to load, and how."""

import argparse
import re
from collections.abc import Callable
from dataclasses import fields

from iron_serve.operators import DEVICES
from iron_serve.settings import Settings


def add_model_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        metavar="M",
        help="gemma4 (the default), gemma4:e2b, gemma4:e4b, a Hub repository, a folder or a .gguf file",
    )
    add_device_settings(parser)


def add_device_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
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


def add_engine_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--cache-size",
        type=byte_size,
        metavar="SIZE",
        help="for the prefix cache, such as 512M; 0 turns it off (default: 2G, or an eighth of the memory if less)",
    )
    add(
        "--draft",
        metavar="M",
        help="what guesses tokens ahead: lookup (the default), none, or a Gemma 4 -assistant model beside lookup",
    )


def settings(arguments: argparse.Namespace) -> Settings:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Settings)}
    return Settings(**{name: value for name, value in given.items() if value is not None})


def byte_size(text: str) -> int:
    match = re.fullmatch(r"0|(\d+\.?\d*) ?([KMGT])(?:I?B)?", text.strip().upper())
    if match is None:
        raise argparse.ArgumentTypeError("must be 0, or a size with a unit, such as 512M or 4G")
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1)) if match[1] else 0


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d{1,6}\.?\d*) ?([smh]?)", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError("must be a time, such as 90s, 10m or 2h")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return number
