"""Write a Gemma 4 checkpoint as a q4nx folder, FastFlowLM's format for the NPU."""

import argparse
import logging
from pathlib import Path

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="M", help="an alias, a Hub repository, a folder or a .gguf file")
    parser.add_argument("folder", metavar="OUT", type=Path, help="the folder to make")


def run(arguments: argparse.Namespace) -> None:
    from iron_serve.weights.convert import npu_changes
    from iron_serve.weights.formats import read_checkpoint
    from iron_serve.weights.locate import locate
    from iron_serve.weights.q4nx_export import export

    checkpoint, folder = read_checkpoint(locate(arguments.source)), arguments.folder.expanduser().resolve()
    changes = npu_changes(checkpoint, bits=4)
    export(checkpoint, folder)
    log.info("; ".join(["Wrote %s", *changes]), folder)
