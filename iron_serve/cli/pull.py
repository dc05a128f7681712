"""Download, convert and check a model now, so that the first start is quick."""

import argparse

from iron_serve.cli.options import add_device_settings, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="M", nargs="?", help="as for --model (default: gemma4)")
    add_device_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    from iron_serve.devices.placement import place_model

    chosen = settings(arguments)
    print(f"{chosen.model} is ready to run on {place_model(chosen).description}")
