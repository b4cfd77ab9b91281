"""The command line."""

import argparse
import importlib
import pkgutil
import signal
import sys
from pathlib import Path

from . import suites
from .report import Report
from .trials import CheckFailed, Plan

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time simpleio and its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--runs", type=int, metavar="N", help="samples of each (default: 5; 1 if quick)")
    parser.add_argument("--quick", action="store_true", help="tiny counts: a smoke test, not a measurement")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample to this file")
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
    for name in arguments.suites or SUITES:
        report.begin(name)
        try:
            importlib.import_module(f"{suites.__name__}.{name}").run(plan, report)
        except CheckFailed as error:
            sys.exit(f"FAILED in {name}: {error}")
    if arguments.json:
        report.dump(arguments.json)


if __name__ == "__main__":
    main()
