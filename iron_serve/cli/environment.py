"""Every serving flag can be given as a variable: --cache-size as IRON_SERVE_CACHE_SIZE."""

import argparse
import os
from collections.abc import Iterator

from iron_serve.errors import StartupError

SWITCHES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def flags_from_environment(parser: argparse.ArgumentParser) -> Iterator[str]:
    """Yield them as arguments, to go before the command line's own, which then win. Commas separate repeats."""
    for action in parser._actions:
        flag = action.option_strings[-1] if action.option_strings else ""
        name = f"IRON_SERVE_{flag.removeprefix('--').replace('-', '_').upper()}"
        if not flag or flag in ("--help", "--version") or not (value := os.environ.get(name, "").strip()):
            continue
        if action.nargs != 0:
            repeats = value.split(",") if isinstance(action, argparse._AppendAction) else [value]
            yield from (f"{flag}={each.strip()}" for each in repeats)
        elif value.lower() not in SWITCHES:
            raise StartupError(f"{name} is {value!r}, but must be one of {', '.join(SWITCHES)}")
        elif SWITCHES[value.lower()]:
            yield flag
