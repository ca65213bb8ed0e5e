"""Errors and warnings of both tools."""

import sys

from tqdm import tqdm


class UsageError(Exception):
    """An invalid flag or input file. The tools print the message and exit with status 2."""


def print_status(message: str) -> None:
    """Print to standard error, above any progress bar."""
    tqdm.write(message, file=sys.stderr)


def print_warning(message: str) -> None:
    print_status(f"warning: {message}")
