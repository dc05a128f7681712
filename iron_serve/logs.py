"""Where a process of ours logs: plain lines on standard error, without other libraries' chatter."""

import logging


def start_logging() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("iron_serve").setLevel(logging.INFO)
