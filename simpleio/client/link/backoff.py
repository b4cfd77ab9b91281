"""How long to wait after a failure.

Retrying at once would add to the load of a server that is already failing. Invariant: no delay is above
``max``, however many attempts came before, so a client is back soon after even a long outage.
"""

import math
import random
from dataclasses import dataclass

from ... import options

chance = random.SystemRandom().random  # forked workers, and programs that seed `random`, still spread out


@dataclass(frozen=True)
class Backoff:
    """Delays of ``min * factor ** attempts`` seconds, up to ``max``.

    ``jitter``, from 0 to 1, shortens each delay by up to that share, so that many clients spread out.
    Without it, a client keeps to its first five delays exactly, and shortens later ones by up to half.
    A value out of range raises ``ValueError``.
    """

    min: float = 0.1
    max: float = 10
    factor: float = 2
    jitter: float = 0

    def __post_init__(self) -> None:
        if options.seconds("Backoff min", self.min) > options.seconds("Backoff max", self.max):
            raise ValueError(f"Backoff min ({self.min}) must not be above max ({self.max})")
        if not 1 <= self.factor < math.inf:
            raise ValueError(f"Backoff factor must be 1 or more, not {self.factor}")
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"Backoff jitter must be from 0 to 1, not {self.jitter}")

    def delay(self, attempts: int) -> float:
        """The delay after a failure that ``attempts`` others came before."""
        capped = attempts * math.log(self.factor) >= math.log(self.max / self.min)
        delay = self.max if capped else self.min * self.factor**attempts
        return delay * (1 - self.jitter * chance()) if self.jitter else delay
