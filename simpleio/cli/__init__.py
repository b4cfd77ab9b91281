"""The ``simpleio`` command."""

import argparse
import logging
import signal
from typing import Any, NoReturn

from .._system import forks
from ..errors import Error
from ..protocol.ids import split
from . import demo, inspect, listen, push, relay, send, serve
from .console import CLOSED_PIPE, MISTAKE, OneLine, Stop, say, standard_streams


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISTAKE, f"{self.prog}: {message} (see {self.prog} --help)\n")


class _Command(_Parser):
    """Takes ``send URL --json BODY``, which a plain parser refuses."""

    _mixing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._mixing:
            return super().parse_known_args(args, namespace)
        self._mixing = True
        return self.parse_known_intermixed_args(_with_ids_attached(args), namespace)


def _with_ids_attached(words: list[str]) -> list[str]:
    """An id or a position may begin with a dash, and would then be taken for an option."""
    attached: list[str] = []
    for word in words:
        option = attached[-1] if attached else ""
        if option == "--since" or (
            option in ("--retry", "--drop", "--cancel", "--job", "--id") and split(word)[1]
        ):
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached


def _terminate(*_: object) -> None:
    raise Stop


@standard_streams()
def main(arguments: list[str] | None = None) -> int:
    parser = _Parser(prog="simpleio", description="Reliable two-way messaging over plain HTTP.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Command)
    for command in (serve, push, send, listen, inspect, relay, demo):
        command.add_to(commands)
    options = parser.parse_args(arguments)
    if not getattr(options, "app", None):  # an application's own failures deserve their tracebacks
        handler = logging.StreamHandler()
        handler.setFormatter(OneLine())
        logging.basicConfig(handlers=[handler])
    before = forks.handle_sigterm(_terminate)
    try:
        status: int = options.run(options)
    except BrokenPipeError:
        return CLOSED_PIPE
    except (Error, OSError, ValueError) as error:
        say(str(error))
        return MISTAKE
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if isinstance(stop, Stop) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)
    return status
