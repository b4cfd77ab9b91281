"""Which events this run has passed, for want of a handler.

The server keeps a passed message, but our cursor has moved beyond it. So when a handler for it appears, we
must ask again, and before any later message of that event runs.

Invariant: `widen` sees every change of interest before a message is judged by it. The names come from the
server, so only so many are kept. Beyond that, any new handler is assumed to want something that was passed.
"""

#: The events that the user's code takes. None means all of them.
Interest = frozenset[str | None] | None

MOST_EVENTS = 1024


class Passes:
    def __init__(self) -> None:
        self.interest: Interest = frozenset()
        self.count = 0  # of the messages that have been passed
        self._events: set[str | None] = set()
        self._reported: set[str | None] = set()
        self._news: list[str | None] = []

    def add(self, event: str | None) -> None:
        self.count += 1
        if self.interest is None:  # the receiver that took everything has just gone
            self.interest = frozenset()
        if len(self._events) < MOST_EVENTS:
            self._events.add(event)
        if event not in self._reported and len(self._reported) < MOST_EVENTS:
            self._reported.add(event)
            self._news.append(event)

    def widen(self, interest: Interest) -> bool:
        """Note the present interest. True if it takes something that was passed, which all comes again."""
        before, self.interest = self.interest, interest
        if interest is None:
            wanted = bool(self._events)
        elif len(self._events) < MOST_EVENTS:
            wanted = not self._events.isdisjoint(interest)
        else:
            wanted = before is not None and not interest <= before
        if wanted:
            self._events.clear()
        return wanted

    def take_news(self) -> list[str | None]:
        """The events that have been passed for the first time, to be logged."""
        news, self._news = self._news, []
        return news
