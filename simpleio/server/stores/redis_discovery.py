"""Finds the primaries, with redis-py's Sentinel and Cluster clients.

Those clients only say where the data is. The store's commands do not go through them, because their retries
cannot tell a commit that never ran from one whose answer was lost.
"""

from collections.abc import Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.connection import parse_url
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import RedisClusterException
from redis.retry import Retry
from redis.sentinel import Sentinel

from ...errors import StoreError
from .redis_connections import describe
from .redis_url import Address, Location

PATIENCE = 1.0  # seconds to wait for one sentinel or node, before asking the next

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
        "socket_timeout": PATIENCE,
        "socket_connect_timeout": PATIENCE,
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
    nodes = [ClusterNode(host, port) for host, port in addresses]  # type: ignore[no-untyped-call]
    try:
        client: Any = RedisCluster(
            startup_nodes=nodes, require_full_coverage=False, **_client_options(location)
        )
    except (redis.RedisError, RedisClusterException) as error:
        raise StoreError(describe(error)) from None
    with client:
        primaries: Primaries = [None] * REDIS_CLUSTER_HASH_SLOTS
        for slot, (primary, *_) in client.nodes_manager.slots_cache.items():
            primaries[slot] = (primary.host, primary.port)
        return primaries
