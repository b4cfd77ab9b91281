"""Messages that are sent inside a caller's transaction, and exist only if it commits.

Writing to the log in that transaction would lock its record for as long as that stays open. So on a store
with a `Stage` the caller writes a row that nobody else needs, and after the commit any process may move it to
the log. Limits are checked at staging, because after the commit it is too late to refuse. The sender
watches the transaction so as to move its rows at once, and the sweep finds those whose sender has died.

On other stores the message waits in this process, and is sent when the caller's library reports the commit.
By then the caller's work is done, so a failure goes to the delivery or the log, and is never raised.
"""

import contextlib
import hashlib
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from .._foreign.connections import Caller, caller_of
from .._system.threads import Alarm, join
from ..delivery import Delivery
from ..errors import Closed, Error, QueueFull, StoreError
from ..protocol.messages import Message
from .kinds import KINDS
from .log.log import Log
from .log.records import Sent
from .log.transaction import Damaged, Transaction
from .mailbox.moves import Mailbox
from .mailbox.sending import MAILBOX_FULL, MailboxSender
from .stores.contract import ASK_AGAIN_S, Stage, StoreWithStage
from .transactor import Transactor

log = logging.getLogger("simpleio")

FIRST_LOOK_S = 0.002  # after staging, at which we ask whether the transaction has ended
LONGEST_PAUSE_S = 0.1  # between later looks
REST = 8  # times the length of a look, so that a busy sender's messages are moved in batches
KEYS_A_SWEEP = 1000
PRUNE_PAUSE_S = 10.0


class Staged(NamedTuple):
    """One call whose transaction is not known to have ended."""

    transaction: int
    keys: list[str]
    ids: list[str]


class Staging:
    def __init__(self, transactor: Transactor, sender: MailboxSender) -> None:
        self._transactor = transactor
        self._sender = sender
        self._stage = transactor.store.stage if isinstance(transactor.store, StoreWithStage) else None
        self._open: dict[str, Staged] = {}  # by token
        self.first_times: set[bytes] = set()  # without a stage, for tests
        self._keeps_first_times = False
        self._latest = 0.0  # when the last was added
        self._rest_until = self._prune_at = 0.0
        self._moving = threading.RLock()  # or the watcher and the sweep would each load the same large rows
        self._watcher = Alarm("commits", self._watch)

    def _caller(self, connection: object) -> Caller:
        """Raises unless it suits the store."""
        caller = caller_of(connection)
        if self._stage is not None:
            if not caller.is_postgres():
                raise ValueError(
                    "the connection must be to the store's database, and this one is not to PostgreSQL"
                )
            self._stage.require_same_database(caller.execute, caller.address)
        return caller

    def send(self, user: str, sent: Sent, connection: object) -> list[Delivery]:
        caller, sender, sent.staged = self._caller(connection), self._sender, True
        if not sent.bodies:
            return []
        # Before any delivery is made: the batch may be of any size.
        if self._stage is not None and not self._has_room(self._stage, caller, user, sent):
            raise QueueFull(MAILBOX_FULL)
        made = sender.promise(user, sent)  # first: in autocommit, the answer may come before we return
        ttl = sent.ttl  # a commit shortens that
        try:
            self._at_commit(caller, user, sent, self._append)
        except BaseException:
            sender.deliveries.fail([(each.id, False, Error("not sent")) for each in made], told=True)
            raise
        sender.start_ttl(made, ttl)
        return made

    def publish(self, channel: str, sent: Sent, connection: object) -> list[str]:
        caller = self._caller(connection)
        if self._stage is None:
            self._after_commit(caller, sent, partial(self._publish, channel, sent))
            return []
        members = sorted(self._stage.members(caller.execute, channel))
        room = self._room(self._stage, caller, members, sent)
        # The full ones too: by the commit they may have room, and if not, their clients are told of the gap.
        if users := [user for user in members if not isinstance(room[user], Damaged)]:
            self._put(self._stage, caller, users, sent)
        return [user for user in members if room[user] is not True]

    def append(self, key: str, sent: Sent, connection: object) -> None:
        """For a log that takes what is sent in a transaction whatever its limits, and tells no sender."""
        self._at_commit(self._caller(connection), key, sent, self._append_promised)

    def append_if_room(self, key: str, sent: Sent, connection: object) -> bool:
        """`append`, if the log has room now. Once the caller has committed, it is too late to refuse."""
        caller = self._caller(connection)
        if self._stage is None:
            has_room = self._transactor.transact(key, lambda log: log.has_room(len(sent.bodies), sent.size()))
        else:
            has_room = self._has_room(self._stage, caller, key, sent)
        if has_room:
            self._at_commit(caller, key, sent, self._append_promised)
        return bool(has_room)

    def _at_commit(self, caller: Caller, key: str, sent: Sent, append: Callable[[str, Sent], None]) -> None:
        if self._stage is None:
            self._after_commit(caller, sent, partial(append, key, sent))
        else:
            self._put(self._stage, caller, [key], sent)

    def keep_first_times_here(self) -> None:
        """Only for tests: a record that dies with the process would not stop a repeat after a crash."""
        self._keeps_first_times = True

    def first_time(self, message: Message, connection: object) -> bool:
        if self._stage is None and not self._keeps_first_times:
            raise Error("first_time needs a postgresql:// store, in the database that the handler writes to")
        if not isinstance(message, Message):
            raise TypeError(f"first_time takes the handler's Message, not {type(message).__name__}")
        caller = self._caller(connection)
        if caller.commits_each_statement():
            raise ValueError("first_time needs an open transaction, and this connection is in autocommit")
        identity = msgspec.json.encode([message.user, message.client_id, message.id])
        key = hashlib.sha256(identity).digest()  # an id can be a secret
        if self._stage is not None:
            return self._stage.first_time(caller.execute, key)
        if is_first := key not in self.first_times:
            caller.at_end(lambda committed: None if committed else self.first_times.discard(key))
            self.first_times.add(key)
        return is_first

    def _rolled_back(self, ids: list[str]) -> None:
        why = "the message was not sent, because its transaction was rolled back"
        self._sender.deliveries.fail([(id, False, Error(why)) for id in ids], told=True)

    # With a stage

    def _room(self, stage: Stage, caller: Caller, keys: list[str], sent: Sent) -> dict[str, bool | Damaged]:
        """Whether each log has room. One that changes too fast to be read is taken to have it."""
        count, size = len(sent.bodies), sent.size()

        def has_room(transaction: Transaction, staged_count: int, staged_size: int) -> bool:
            log = KINDS[type(transaction.state)](transaction, self._transactor.rules, self._transactor.origin)
            return log.has_room(staged_count + count, staged_size + size)

        return {**dict.fromkeys(keys, True), **stage.look(caller.execute, keys, has_room)}

    def _has_room(self, stage: Stage, caller: Caller, key: str, sent: Sent) -> bool:
        if isinstance(room := self._room(stage, caller, [key], sent)[key], Damaged):
            raise room
        return room

    def _put(self, stage: Stage, caller: Caller, keys: list[str], sent: Sent) -> None:
        self._open[sent.token] = Staged(stage.put(caller.execute, keys, sent), keys, _ids(sent))
        self._latest = time.monotonic()
        self._watcher.set(self._latest + FIRST_LOOK_S)

    def _move(self, keys: list[str]) -> None:
        if keys:
            self._transactor.transact_each(keys, Log.accept_staged)

    def _watch(self) -> float:
        if (started := time.monotonic()) < self._rest_until:
            return self._rest_until
        try:
            self._look()
        except StoreError:  # the sweep reports it
            return time.monotonic() + ASK_AGAIN_S
        now = time.monotonic()
        pause = min(max((now - self._latest) / 4, FIRST_LOOK_S), LONGEST_PAUSE_S)
        self._rest_until = now + min(REST * (now - started), LONGEST_PAUSE_S)
        return now + pause if self._open else math.inf

    def _look(self) -> None:
        if self._stage is None or not (calls := self._open.copy()):
            return
        fates = self._stage.fates(list({call.transaction for call in calls.values()}))
        committed: set[str] = set()
        for token, call in calls.items():
            if call.transaction in fates:
                self._open.pop(token, None)  # if the move fails, it is the sweep's to do
                if fates[call.transaction]:
                    committed.update(call.keys)
                else:
                    self._rolled_back(call.ids)
        with self._moving:
            self._move(sorted(committed))

    def sweep(self) -> None:
        if self._stage is not None:
            keys = self._stage.keys(KEYS_A_SWEEP)
            with self._moving:
                self._move(keys)
            if time.monotonic() >= self._prune_at:
                self._prune_at = time.monotonic() + PRUNE_PAUSE_S
                self._stage.prune()

    def close(self) -> None:
        self._watcher.stop()
        join([self._watcher.thread], 1)
        if self._transactor.error is None:
            with contextlib.suppress(StoreError):
                self._look()

    # Without one

    def _after_commit(self, caller: Caller, sent: Sent, store: Callable[[], None]) -> None:
        began = time.monotonic()

        def ended(committed: bool) -> None:
            if not committed:
                self._rolled_back(_ids(sent))
                return
            sent.age_by(time.monotonic() - began)
            try:
                if self._sender.closed:
                    raise Closed("the server is closed")
                store()
            except Exception as error:
                self._lost(sent, error)

        caller.at_end(ended)

    def _append(self, user: str, sent: Sent) -> None:
        deadline = time.monotonic() + sent.ttl  # its delivery's, so a wait for the store counts

        def append(box: Mailbox) -> int:
            return box.accept(replace(sent, ttl=max(0.0, deadline - time.monotonic())))

        if not self._transactor.transact(user, append):
            raise QueueFull(MAILBOX_FULL)

    def _append_promised(self, key: str, sent: Sent) -> None:
        self._transactor.transact(key, lambda log: log.accept(sent, promised=True))

    def _publish(self, channel: str, sent: Sent) -> None:
        if full := self._sender.publish(channel, sent):
            log.warning("A publish after a commit missed %d full or damaged mailbox(es)", len(full))

    def _lost(self, sent: Sent, cause: Exception) -> None:
        error = cause if isinstance(cause, Error) else StoreError(f"the message was not stored: {cause!r}")
        may_be_stored = not isinstance(error, QueueFull | Closed)
        if not self._sender.deliveries.fail([(id, may_be_stored, error) for id in _ids(sent)]):
            log.error("A message could not be sent after its transaction committed: %s", error)


def _ids(sent: Sent) -> list[str]:
    """Of its deliveries."""
    return sent.aliases() if sent.origin else []
