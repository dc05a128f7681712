"""Delete what iron-serve downloaded or converted for a model. Your own files stay."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stored", metavar="M", help="an alias, or a name from `iron-serve list`")


def run(arguments: argparse.Namespace) -> None:
    from iron_serve.weights.inventory import remove

    print(f"Freed {remove(arguments.stored) / 1e6:,.0f} MB")
