"""Catches repeats from a peer whose ids say nothing about their order."""

from collections import OrderedDict
from collections.abc import Iterable

from .limits import RECENT_BYTES, RECENT_IDS
from .messages import Ack, ack_weight

FORGOTTEN = "the handler did run, but its reply is no longer kept"


class Recent:
    """The latest acks by id. Replies are forgotten before ids are, so large ones cannot cause repeats."""

    def __init__(self, acks: Iterable[Ack] = (), keep: int = RECENT_IDS) -> None:
        self.acks: OrderedDict[str, Ack] = OrderedDict()
        self._keep = keep
        self._replies: OrderedDict[str, int] = OrderedDict()
        self._bytes = 0
        for ack in acks:
            self.add(ack)

    def add(self, ack: Ack) -> None:
        self.acks[ack.id] = ack
        if ack.body or ack.error not in (None, FORGOTTEN):
            self._bytes += ack_weight(ack) - self._replies.get(ack.id, 0)
            self._replies[ack.id] = ack_weight(ack)
        if len(self.acks) > self._keep:
            self._bytes -= self._replies.pop(self.acks.popitem(last=False)[0], 0)
        while self._bytes > RECENT_BYTES and len(self._replies) > 1:
            id, size = self._replies.popitem(last=False)
            self._bytes -= size
            self.acks[id] = Ack(id, error=FORGOTTEN)
