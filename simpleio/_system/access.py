"""How much may be done to a store or an outbox by whoever opens it."""

import enum


class Access(enum.Enum):
    OWN = "create it, migrate it and change it"
    CHANGE = "change it, if it exists and has the current format"
    LOOK = "only read it, likewise"


def needs_migrating(kind: str) -> str:
    """What to tell somebody who may not migrate a ``kind``, which is "store" or "outbox"."""
    owner = "client" if kind == "outbox" else "server"
    return f"it has an older format: upgrade its {owner} and start that once, which migrates it"
