"""Who runs when, and how often."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

C = TypeVar("C")
T = TypeVar("T")

PATIENCE = 60  # seconds; a longer wait for anything is a failure


class CheckFailed(Exception):
    """A message was not confirmed, or did not arrive as it was sent. It ends the suite."""


class Unavailable(Exception):
    """A contender needs something that is not installed."""


@dataclass(frozen=True)
class Plan:
    runs: int
    quick: bool

    def interleave(
        self, contenders: Mapping[str, C], trial: Callable[[C, int], T], count: int, warm_up: bool = True
    ) -> dict[str, list[T]]:
        """Call ``trial(contender, count)`` for each contender in turn, ``runs`` times over.

        With ``warm_up``, each first gets a tenth of the count. A different one opens each round, so none
        always runs in the wake of the same other. When ``quick``, the count is cut to a fiftieth.
        """
        count = max(1, count // 50) if self.quick else count

        def attempt(name: str, count: int) -> T:
            gc.collect()  # nobody pays for another's garbage
            try:
                return trial(contenders[name], count)
            except CheckFailed as error:
                raise CheckFailed(f"{name}: {error}") from error

        names = list(contenders)
        for name in names if warm_up else ():
            attempt(name, max(1, count // 10))
        samples: dict[str, list[T]] = {name: [] for name in names}
        for _ in range(self.runs):
            for name in names:
                samples[name].append(attempt(name, count))
            names = names[1:] + names[:1]
        return samples
