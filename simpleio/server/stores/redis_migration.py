"""Brings a Redis from format version 1 to the current one. Any number of workers may do so at once.

First each tag is fenced: its old index of users becomes the list of those still to convert, and a string
takes the index's place. A version 1 commit that changes a state writes to that index, so from then on it
fails, for any user, and its worker then reads the format again and refuses all work. Redis does not undo a
failed script, but what that one wrote is under a key that nothing reads once the user has been set aside.

Then each user's old hash is set aside, and its new state is marked as unconverted. The conversion is an
ordinary commit on that mark, so it happens once and whole. Each step can be repeated after a kill. A damaged
user keeps the mark, which reads as damage, and the old hash, for the operator.
"""

from functools import partial

from ...errors import StoreError
from ...protocol.ids import new_token
from ..core.transaction import Damaged
from . import redis_scripts as scripts
from . import version1
from .optimistic import ABSENT, Attempt, Clock, Snapshot
from .queries import fetch_alone
from .redis_backend import RedisBackend, RedisTransaction
from .redis_connections import Run, script
from .redis_scripts import Script

MIGRATING = b"1 to 2"  # the format meanwhile, which a version 1 worker refuses
FORMATS = (b"1", MIGRATING)
UNCONVERTED = b"unconverted-"  # as long as a version
STEP = 100  # users that are listed at a time

#: Changes the format from ARGV[1] to ARGV[2]. Each script here starts with a removal, so that a full Redis
#: can be migrated, and then drained.
_SET_FORMAT = Script("""
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return end
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[2])
""")

#: ARGV is the users that a scan has found, in case the index lacks any.
_FENCE = Script("""
local due, online, unconverted = unpack(KEYS)
local kind = redis.call('TYPE', due).ok
if kind == 'string' then return end
redis.call('DEL', online)
if kind == 'zset' then redis.call('RENAME', due, unconverted) end
redis.call('SET', due, 'this key keeps workers of format version 1 from committing')
for _, user in ipairs(ARGV) do redis.call('ZADD', unconverted, 0, user) end
""")

#: ARGV is the user and the mark. Returns the old hash, or nothing if there is no more to convert.
_SET_ASIDE = Script("""
local unconverted, old, lock, aside, mailbox, schedule = unpack(KEYS)
if not redis.call('ZSCORE', unconverted, ARGV[1]) then return {} end
redis.call('DEL', lock)
if redis.call('EXISTS', aside) == 0 and redis.call('EXISTS', old) == 1 then
    redis.call('RENAME', old, aside)
    redis.call('HSET', mailbox, 'state', ARGV[2])
    redis.call('ZADD', schedule, 'inf', ARGV[1])
end
if redis.call('HGET', mailbox, 'state') ~= ARGV[2] or redis.call('TYPE', aside).ok ~= 'hash' then
    return {}
end
return redis.call('HGETALL', aside)
""")

#: Takes the same keys and arguments.
_FINISH = Script("""
local unconverted, old, _, aside, mailbox = unpack(KEYS)
redis.call('ZREM', unconverted, ARGV[1])
redis.call('UNLINK', old)
if redis.call('HGET', mailbox, 'state') ~= ARGV[2] then redis.call('UNLINK', aside) end
""")


def migrate(run: Run) -> None:
    run([script(_SET_FORMAT, [scripts.FORMAT_KEY], b"1", MIGRATING)])
    for tag, users in enumerate(_scan_users(run)):
        run([script(_FENCE, [scripts.key(tag, name) for name in ("due", "online", "unconverted")], *users)])
    clock = Clock()
    backend = RedisBackend(run, [clock] * scripts.TAGS, "", even_if_full=True)
    backend.read([""])  # sets the clock
    for tag in range(scripts.TAGS):
        while listed := run([("ZRANGE", scripts.key(tag, "unconverted"), 0, STEP - 1)])[0]:
            for user in listed:
                _migrate_user(run, backend, clock, tag, user.decode())
    run([script(_SET_FORMAT, [scripts.FORMAT_KEY], MIGRATING, scripts.VERSION)])


def _scan_users(run: Run) -> list[set[str]]:
    """For each tag."""
    users: list[set[str]] = [set() for _ in range(scripts.TAGS)]
    cursor = None
    while cursor != b"0":
        cursor, keys = run([("SCAN", cursor or 0, "MATCH", "simpleio:{*}:user:*", "COUNT", 1000)])[0]
        for key in keys:
            user = key.decode(errors="replace").partition("}:user:")[2]
            if key == scripts.key(tag := scripts.tag_of(user), f"user:{user}").encode():
                users[tag].add(user)
    return users


def _migrate_user(run: Run, backend: RedisBackend, clock: Clock, tag: int, user: str) -> None:
    names = ("unconverted", f"user:{user}", f"lock:{user}", f"version1:{user}", f"mailbox:{user}", "schedule")
    keys = [scripts.key(tag, name) for name in names]
    if found := run([script(_SET_ASIDE, keys, user, UNCONVERTED)])[0]:
        transaction = backend.begin(user, ABSENT, clock.now(), partial(fetch_alone, backend.fetch))
        if _convert(transaction, dict(zip(found[::2], found[1::2], strict=True))):
            mark = Snapshot(UNCONVERTED, b"")
            attempt = Attempt(user, mark, clock.now(), new_token(), transaction)  # with a lock's tolerance
            committed, current = backend.commit([attempt])[0]
            if not committed and current.version == UNCONVERTED:
                raise StoreError("Redis: a user's data could not be migrated yet")
    run([script(_FINISH, keys, user, UNCONVERTED)])


def _convert(transaction: RedisTransaction, fields: dict[bytes, bytes]) -> bool:
    """False if the data is damaged."""
    entries = [value for name, value in fields.items() if name.startswith(b"e")]
    notes = {name[1:].decode(errors="replace"): fields[name] for name in fields if name.startswith(b"n")}
    try:
        version1.convert(transaction, fields.get(b"state", b""), entries, notes)
    except Damaged:
        return False
    return True
