"""How a transaction reads from a store across a network, and how many transactions share their trips.

In a group of transactions each reads one or two things, and a trip for each would take much of the
time. But an action may be run again, so in a group it is stopped at a read. The group's reads then go in one
trip, and the actions run again with the answers at hand.

Invariant: an answer is for one version of a record, and is used only by a transaction on that version.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

SMALL = 20_000  # bytes of messages in a record whose reads are gathered, so that a trip's answer is bounded


class Query(NamedTuple):
    key: str
    version: bytes
    what: str
    details: tuple[Any, ...]
    size: int  # of the record


#: Makes one trip. An answer may be an exception, which is for that query's transaction alone.
FetchAll = Callable[[Sequence[Query]], list[Any]]
Fetch = Callable[[Query], Any]


class Postponed(Exception):
    """The action is to run again after `Reads.gather`."""


class Reads:
    def __init__(self, fetch_all: FetchAll) -> None:
        self._fetch_all = fetch_all
        self._answers: dict[Query, Any] = {}
        self._wanted: list[Query] = []
        self._postponed: set[tuple[str, str]] = set()  # once for each record and kind, so that reruns are few

    def together(self, query: Query) -> Any:
        if query in self._answers:
            return or_raise(self._answers[query])
        if query.size > SMALL or (query.key, query.what) in self._postponed:
            return fetch_alone(self._fetch_all, query)
        self._postponed.add((query.key, query.what))
        self._wanted.append(query)
        raise Postponed

    def gather(self) -> None:
        wanted, self._wanted = self._wanted, []
        if wanted:
            self._answers.update(zip(wanted, self._fetch_all(wanted), strict=True))


def fetch_alone(fetch_all: FetchAll, query: Query) -> Any:
    return or_raise(fetch_all([query])[0])


def or_raise(answer: Any) -> Any:
    """Where one trip has many answers, each refusal stands in its answer's place."""
    if isinstance(answer, Exception):
        raise answer
    return answer
