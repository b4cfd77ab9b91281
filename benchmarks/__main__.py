"""The command line."""

import argparse
import importlib
import pkgutil
import signal
import sys
import time
import traceback
from pathlib import Path

from . import suites
from .published import DETAILS, HEADLINE
from .report import Report
from .trials import Plan

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
DEFAULT = list(dict.fromkeys(suite for _, suite, _ in HEADLINE + DETAILS))


class TimedOut(BaseException):
    """Not an ``Exception``, so that no contender takes it for an error of its own."""


def _time_out(*_: object) -> None:
    raise TimedOut("the suite took longer than --timeout")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time simpleio and its peers.")
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: those in the manual)"
    )
    parser.add_argument("--runs", type=int, metavar="N", help="samples of each (default: 5; 1 if quick)")
    parser.add_argument("--quick", action="store_true", help="tiny counts: a smoke test, not a measurement")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample to this file")
    parser.add_argument("--timeout", type=int, default=0, metavar="S", help="give up a suite after this long")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"no suite named {unknown[0]!r}: choose from {', '.join(SUITES)}")
    if arguments.runs is not None and arguments.runs < 1:
        parser.error("--runs must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the servers are stopped
    plan = Plan(runs=arguments.runs or (1 if arguments.quick else 5), quick=arguments.quick)
    report = Report(plan)
    signal.signal(signal.SIGALRM, _time_out)
    failed = []
    for name in arguments.suites or DEFAULT:
        report.begin(name)
        start, failure = time.monotonic(), "interrupted"
        try:
            signal.alarm(arguments.timeout)
            importlib.import_module(f"{suites.__name__}.{name}").run(plan, report)
            failure = ""
        except (Exception, TimedOut) as error:
            traceback.print_exc()
            failure = f"{type(error).__name__}: {error}"
            failed.append(name)
        finally:
            signal.alarm(0)
            report.end(time.monotonic() - start, failure or None)
            if arguments.json:
                report.dump(arguments.json)
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
