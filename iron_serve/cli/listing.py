"""List the models that iron-serve has downloaded or converted."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(_: argparse.Namespace) -> None:
    from iron_serve.home import home
    from iron_serve.weights.inventory import size_of, stored

    lines = [f"{size_of(folders) / 1e6:8,.0f} MB  {model}" for model, folders in stored().items()]
    print("\n".join(lines) or f"Nothing is stored in {home()}")
