"""The ``simpleio`` command."""

import argparse
import sys

from ..errors import Error
from . import demo


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="simpleio", description="Reliable two-way messaging over plain HTTP."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except (Error, OSError, ValueError) as error:
        print(f"simpleio: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
