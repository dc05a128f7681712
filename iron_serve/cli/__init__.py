"""The iron-serve command. Each subcommand is a module with `add_arguments` and `run`, and imports lazily."""

import argparse
import sys
from importlib.metadata import version
from types import ModuleType

from iron_serve.cli import bench, chat, cluster, convert, doctor, listing, pull, remove, serve
from iron_serve.cli.environment import flags_from_environment
from iron_serve.errors import StartupError
from iron_serve.logs import start_logging

COMMANDS: dict[str, ModuleType] = {
    "chat": chat,
    "pull": pull,
    "list": listing,
    "rm": remove,
    "doctor": doctor,
    "convert": convert,
    "bench": bench,
    "cluster": cluster,
}


def main() -> None:
    words = sys.argv[1:]
    name = words.pop(0) if words and words[0] in COMMANDS else ""
    command = COMMANDS.get(name, serve)
    parser = _parser(name, command)
    start_logging()
    try:
        inherited = [] if command is doctor else flags_from_environment(parser)  # its flags only share their names
        command.run(parser.parse_args([*inherited, *words]))
    except StartupError as error:
        sys.exit(f"iron-serve: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser(name: str, command: ModuleType) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"iron-serve {name}".strip(), description=command.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.add_arguments(parser)
    if command is serve:
        parser.add_argument("--version", action="version", version=f"%(prog)s {version('iron-serve')}")
        lines = (f"  {other:9}{module.__doc__}" for other, module in COMMANDS.items())
        note = "Each flag is also a variable: --cache-size is IRON_SERVE_CACHE_SIZE."
        parser.epilog = "\n".join([note, "", "other commands:", *lines])
    return parser
