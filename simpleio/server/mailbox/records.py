"""What a mailbox keeps besides its log: the user's clients. Their fields are a format, as the log's are.

`moves` explains the statuses and a client's `Place` and `Losses`, and only it changes them.
"""

from msgspec import Struct, field

from ..inbound.records import Session
from ..log.records import LogState

WAITING, PASSED, REFUSED, CONFIRMED, FAILED = range(5)
UNSETTLED = (WAITING, PASSED, REFUSED)
DELIVERABLE = (*UNSETTLED, CONFIRMED)


class Place(Struct, array_like=True, gc=False):
    """How far a client has got, in numbers of entries."""

    floor: int  # nothing up to here is owed to it
    handed: int  # it may have fetched the messages up to here
    handed_token: str = ""  # of the append in the furthest cursor that it was given
    handed_before: int = 0  # to its earlier runs, so one of those messages may have killed its process
    handed_to_others: int = 0  # likewise to other clients, when it came
    misfits: tuple[str, ...] = ()  # the latest cursors of its that did not fit
    handed_at_bye: int = 0  # a goodbye takes `handed` back, but the client may keep its cursor


class Losses(Struct, array_like=True, gc=False):
    """What it takes to tell a client ``missed``, until it has heard."""

    last: int = 0  # the last message that was removed while it was owed to this client
    told: int = 0  # it knows of the losses up to here
    in_hand: bool = False  # it held a message that was removed, and will miss that if it fetches anew
    while_absent: bool = False  # so it will be told, whatever else it loses before it returns


class Run(Struct, array_like=True, gc=False):
    """The client object that is using a client id. Its ``token`` is empty for a peer that has no sessions."""

    token: str
    displaced: tuple[str, ...] = ()  # the tokens of earlier runs
    started: int = 0  # the message that it last said that it starts
    rewinds: int = 0  # times that it has dropped its inbox, and asked again for what it had passed
    rewinds_due: int = 0  # it is to rewind until it has done so this often, since a message was taken from it

    @property
    def passer(self) -> str:
        """Names it in `Entry.passed`. A new run or a rewind fetches those again, and may run them."""
        return f"{self.token} {self.rewinds}"


class KnownClient(Struct, array_like=True):
    """One client id."""

    id: str
    number: int  # in the order of their coming
    run: Run
    place: Place
    losses: Losses = field(default_factory=Losses)
    sessions: dict[str, Session] = {}  # by stream: see `inbound`
    # How long it stays known: see `clients`.
    since: float = 0.0
    seen: float = 0.0
    live_until: float = 0.0
    receives: bool = True
    chosen: bool = False  # its id is the user's choice, so a later run can resume here
    is_page: bool = False  # it has left, and the tab's next page may resume here
    anonymous: bool = False  # its id is the user
    # Its newest poll: see `polls`.
    poll: str = ""
    poll_until: float = 0.0
    away: int = 0  # seconds for which a page that has left asked to stay known


class Absent(Struct, array_like=True):
    """What most transactions need to know of a user's absent clients: see `absent`."""

    count: int
    due: float  # when one of them next needs tidying
    last: KnownClient | None = None  # the number and the floor of the receiver that is furthest behind
    handed: int = 0  # none has a message in hand above this number
    untold: int | None = None  # the lowest floor of those that have lost nothing in their absence


class MailboxState(LogState, tag="mailbox"):
    clients: dict[str, KnownClient] = field(default_factory=dict)  # those that were live at the last tidying
    absent: Absent | None = None
    births: int = 0  # numbers clients and sessions
    disconnected: float = 0.0  # when its polls were last ended by the site
    releasing: int | None = None  # confirmed entries after this number may no longer be owed to anybody
    direct_until: int = 0  # no waiting entry up to this number was published

    @property
    def empty(self) -> bool:
        return not (self.size or self.known_clients or self.uncollected or self.online)

    @property
    def known_clients(self) -> int:
        return len(self.clients) + (0 if self.absent is None else self.absent.count)

    @property
    def online_until(self) -> float:
        """When the user goes offline, unless a client is heard from. 0 if that has been noticed."""
        return max([each.live_until for each in self.clients.values()], default=0.0) if self.online else 0.0
