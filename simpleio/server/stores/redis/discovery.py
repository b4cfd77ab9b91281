"""Finds the primaries, by asking the sentinels or a node of the cluster.

redis-py's clients only say where the data is. The store's commands do not go through them, because their
retries cannot tell a commit that never ran from one whose answer was lost.
"""

from collections.abc import Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry
from redis.sentinel import Sentinel

from ....errors import StoreError
from .connections import cause_of, describe
from .url import Address, Location

LOOK_UP_PATIENCE_S = 1.0  # to wait for one sentinel or node, before asking the next

#: The primary of each slot. Under Sentinel there is just one slot.
Primaries = list[Address | None]


def slot_of(key: str) -> int:
    return key_slot(key.encode())


def discover(location: Location, known: Sequence[Address]) -> Primaries:
    """``known`` are the nodes that were found before, which may have outlived those in the URL."""
    if location.topology == "sentinel":
        return [_ask_sentinels(location)]
    return _ask_cluster(location, list(dict.fromkeys([*known, *location.seeds])))


def _client_options(location: Location) -> dict[str, Any]:
    given = parse_url(location.url_of(location.seeds[0]))  # type: ignore[no-untyped-call]
    return {
        "socket_timeout": LOOK_UP_PATIENCE_S,
        "socket_connect_timeout": LOOK_UP_PATIENCE_S,
        "retry": Retry(NoBackoff(), 0),
        "ssl": location.scheme == "rediss",
        **{name: value for name, value in given.items() if name.startswith("ssl_")},
        **{name: given[name] for name in ("username", "password", "protocol") if name in given},
    }


def _ask_sentinels(location: Location) -> Address:
    options = {**_client_options(location), "username": None, "password": None, **location.sentinel_login}
    seeds = location.seeds
    client: Any = Sentinel(seeds, sentinel_kwargs=options)
    addresses = dict(zip(map(id, client.sentinels), seeds, strict=True))
    try:
        host, port = client.discover_master(location.service)
        location.seeds = [addresses[id(each)] for each in client.sentinels]  # the one that answered is first
        return host, port
    except redis.RedisError as error:  # its text describes the connections, so it is not repeated
        if "AuthenticationError" in str(error):
            raise StoreError(
                "Redis: a sentinel refused the login: check ?sentinel_password= in the store's URL",
                "login refused",
            ) from None
        raise StoreError(
            f"Redis: no sentinel that can be reached knows a working primary named {location.service!r}"
        ) from None
    finally:
        for sentinel in client.sentinels:
            sentinel.close()


def _ask_cluster(location: Location, addresses: list[Address]) -> Primaries:
    """The view of the first node that knows a primary for every slot, or else of the last that answers."""
    primaries: Primaries = []
    failure = StoreError()
    for address in addresses:
        try:
            primaries = _ask_node(location, address)
        except redis.RedisError as error:
            failure = StoreError(f"{describe(error)} (asked for the cluster's slots)", cause_of(error))
        if primaries and None not in primaries:
            break
    if not primaries:
        raise failure
    return primaries


def _ask_node(location: Location, address: Address) -> Primaries:
    primaries: Primaries = [None] * REDIS_CLUSTER_HASH_SLOTS
    client: Any = redis.Redis(*address, **_client_options(location))
    with client:
        for first, last, (host, port, *_), *_ in client.execute_command("CLUSTER", "SLOTS"):
            primary = host.decode() if host else address[0], port
            primaries[first : last + 1] = [primary] * (last + 1 - first)
    return primaries
