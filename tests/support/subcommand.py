"""The iron-serve command with the chat and cluster subcommands: `python -m tests.support.subcommand chat`."""

from iron_serve import cli
from iron_serve.cli import chat, cluster

cli.COMMANDS |= {"chat": chat, "cluster": cluster}
cli.main()
