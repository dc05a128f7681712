"""The iron-serve command. Each subcommand is a module with `add_arguments` and `run`, and imports lazily."""

import argparse
import logging
import sys
from importlib.metadata import version
from types import ModuleType

from iron_serve.cli import bench, convert, doctor, serve
from iron_serve.errors import StartupError

COMMANDS: dict[str, ModuleType] = {"doctor": doctor, "convert": convert, "bench": bench}


def main() -> None:
    arguments = _parser().parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("iron_serve").setLevel(logging.INFO)
    try:
        arguments.run(arguments)
    except StartupError as error:
        sys.exit(f"iron-serve: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("iron-serve", description=serve.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('iron-serve')}")
    serve.add_arguments(parser)
    parser.set_defaults(run=serve.run)
    commands = parser.add_subparsers(title="other commands", metavar="")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
