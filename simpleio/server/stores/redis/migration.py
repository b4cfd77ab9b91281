"""Brings a Redis from an older format to the current one. Any number of workers may do so at once.

There is one path. Each step does nothing where there is no such data, and can be repeated after a kill.

Older workers check the format only now and then, and Redis does not undo a script that fails half way. So the
data moves to keys that they do not know, and a string, the fence, takes the place of a key that each of their
changes needs. What they write before they come to the fence is never read.

1. Each tag is fenced, and in the same script its version 2 keys get their new names.
2. Each version 1 user's hash is set aside, and its new state is marked as unconverted. The conversion is an
   ordinary commit on that mark, so it happens once and whole. A damaged user keeps the mark, which reads as
   damage, and the old hash, for the operator.
3. Each channel's set becomes a sorted set, which older workers cannot use. Its members are copied, and
   then it is fenced. A channel with no members has no key to fence, so it stays empty to an older worker,
   whoever joins it, until that worker next checks the format.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from ....errors import StoreError
from ....protocol.ids import new_token
from ...log.transaction import Damaged
from .. import version1
from ..remote.optimistic import ABSENT, Proposal, Snapshot, StoreClock
from ..remote.queries import fetch_alone
from . import scripts
from .backend import RedisBackend, RedisTransaction
from .connections import Command, RunCommands
from .scripts import Script

MIGRATING = b"migrating to 3"  # the format meanwhile, which older workers refuse
FORMATS = (b"1", b"1 to 2", b"2", MIGRATING)
UNCONVERTED = b"unconverted-"  # as long as a version
FENCE = "this key stops workers of an older format"
CHANNEL = "simpleio:channel:"
USERS_A_TRIP = 100

#: Sets KEYS[1] to ARGV[1] if it has one of the values that follow. Each script here starts with a removal, so
#: that a full Redis can be migrated, and then drained.
_REPLACE = Script("""
for at = 2, #ARGV do
    if redis.call('GET', KEYS[1]) == ARGV[at] then
        redis.call('DEL', KEYS[1])
        return redis.call('SET', KEYS[1], ARGV[1])
    end
end
""")

#: KEYS are the tag's old and new prefixes. ARGV is the fence, `MIGRATING`, and the version 1 users that a
#: scan has found, in case their index lacks any. The script cannot declare keys that it has yet to list. But
#: they are in the slot of KEYS, which do not exist, so a cluster runs it only while that slot is on one node.
_FENCE_TAG = Script("""
local call, old, new = redis.call, KEYS[1], KEYS[2]
local function kind(name) return call('TYPE', old .. name).ok end
local function move(name, to)
    if kind(name) ~= 'none' then call('RENAME', old .. name, new .. (to or name)) end
end
if kind('schedule') == 'string' then return end
call('DEL', old .. 'online')
move('unconverted')
if kind('due') ~= 'string' then
    move('due', 'unconverted')
    for at = 3, #ARGV do call('ZADD', new .. 'unconverted', 0, ARGV[at]) end
end
for _, user in ipairs(call('ZRANGE', old .. 'schedule', 0, -1)) do
    move('mailbox:' .. user, 'record:' .. user)
    for _, name in ipairs({'order:', 'expiry:'}) do move(name .. user) end
end
for _, name in ipairs({'schedule', 'presence', 'bodies', 'references'}) do move(name) end
call('MSET', old .. 'due', ARGV[1], old .. 'unconverted', ARGV[1], old .. 'schedule', ARGV[2])
""")

#: KEYS[1] is an old channel. Returns its members, unless they have all been copied.
_FREEZE_CHANNEL = Script("""
if redis.call('TYPE', KEYS[1]).ok == 'set' then
    redis.call('SREM', KEYS[1], '')
    redis.call('ZUNIONSTORE', KEYS[1], 1, KEYS[1])
end
if redis.call('TYPE', KEYS[1]).ok ~= 'zset' then return {} end
return redis.call('ZRANGE', KEYS[1], 0, -1)
""")

#: KEYS are the first tag's old schedule and `member_keys`. ARGV is `MIGRATING`, the user and the channel.
#: Once another worker has ended the migration, the user may have left, and so is not added again.
_COPY_MEMBER = Script("""
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return end
redis.call('SREM', KEYS[2], ARGV[3])
redis.call('SADD', KEYS[2], ARGV[3])
redis.call('SADD', KEYS[3], ARGV[2])
""")

#: KEYS[1] is an old channel, and ARGV[1] is the fence. Channels are many, so their fences last only a week.
_FENCE_CHANNEL = Script("""
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1], 'EX', 7 * 86400)
""")

#: ARGV is the user and the mark. Returns the old hash, or nothing if there is no more to convert.
_SET_ASIDE = Script("""
local old, lock, aside, unconverted, record, schedule = unpack(KEYS)
if not redis.call('ZSCORE', unconverted, ARGV[1]) then return {} end
redis.call('DEL', lock)
if redis.call('EXISTS', aside) == 0 and redis.call('EXISTS', old) == 1 then
    redis.call('RENAME', old, aside)
    redis.call('HSET', record, 'state', ARGV[2])
    redis.call('ZADD', schedule, 'inf', ARGV[1])
end
if redis.call('HGET', record, 'state') ~= ARGV[2] or redis.call('TYPE', aside).ok ~= 'hash' then
    return {}
end
return redis.call('HGETALL', aside)
""")

#: Takes the same keys and arguments.
_FINISH = Script("""
local old, _, aside, unconverted, record = unpack(KEYS)
redis.call('ZREM', unconverted, ARGV[1])
redis.call('UNLINK', old)
if redis.call('HGET', record, 'state') ~= ARGV[2] then redis.call('UNLINK', aside) end
""")


def migrate(run: RunCommands, primaries: list[RunCommands]) -> None:
    """``primaries`` has one for each node that holds data."""
    tags = range(scripts.TAGS)
    run([_script(_REPLACE, [scripts.FORMAT_KEY], MIGRATING, *FORMATS)])
    for tag, users in enumerate(_scan_users(primaries)):
        run([_script(_FENCE_TAG, [_old_key(tag, ""), scripts.tagged(tag, "")], FENCE, MIGRATING, *users)])
    clock = StoreClock()
    backend = RedisBackend(run, [clock] * scripts.TAGS, "", even_if_full=True)
    backend.read([""])  # sets the clock; version 1 never ran on a cluster, so there is only one
    for tag in tags:
        while listed := run([("ZRANGE", scripts.tagged(tag, "unconverted"), 0, USERS_A_TRIP - 1)])[0]:
            for user in listed:
                _migrate_user(run, backend, clock, tag, user.decode())
    for key in _scan(primaries, f"{CHANNEL}*"):
        _migrate_channel(run, key)
    run([_script(_REPLACE, [_old_key(tag, "schedule")], FENCE, MIGRATING) for tag in tags])
    run([_script(_REPLACE, [scripts.FORMAT_KEY], scripts.VERSION, MIGRATING)])


def _script(which: Script, keys: Sequence[str], *arguments: object) -> Command:
    return (which, len(keys), *keys, *arguments)


def _old_key(tag: int, name: str) -> str:
    return f"simpleio:{{{tag}}}:{name}"


def _scan(primaries: list[RunCommands], pattern: str) -> Iterator[str]:
    for run in primaries:
        cursor = None
        while cursor != b"0":
            cursor, keys = run([("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)])[0]
            yield from (key.decode(errors="replace") for key in keys)


def _scan_users(primaries: list[RunCommands]) -> list[set[str]]:
    """Those of version 1, for each tag."""
    users: list[set[str]] = [set() for _ in range(scripts.TAGS)]
    for key in _scan(primaries, "simpleio:{*}:user:*"):
        user = key.partition("}:user:")[2]
        if key == _old_key(tag := scripts.tag_of(user), f"user:{user}"):
            users[tag].add(user)
    return users


def _migrate_channel(run: RunCommands, key: str) -> None:
    channel, copies = key.removeprefix(CHANNEL), []
    for user in map(bytes.decode, run([_script(_FREEZE_CHANNEL, [key])])[0]):
        keys = [_old_key(0, "schedule"), *scripts.member_keys(user, [channel])]
        copies.append(_script(_COPY_MEMBER, keys, MIGRATING, user, channel))
    for start in range(0, len(copies), USERS_A_TRIP):
        run(copies[start : start + USERS_A_TRIP])
    run([_script(_FENCE_CHANNEL, [key], FENCE)])


def _migrate_user(run: RunCommands, backend: RedisBackend, clock: StoreClock, tag: int, user: str) -> None:
    keys = [_old_key(tag, f"{kind}:{user}") for kind in ("user", "lock", "version1")]
    keys += [scripts.tagged(tag, name) for name in ("unconverted", f"record:{user}", "schedule")]
    if found := run([_script(_SET_ASIDE, keys, user, UNCONVERTED)])[0]:
        transaction = backend.begin(user, ABSENT, clock.now(), partial(fetch_alone, backend.fetch))
        if _convert(transaction, dict(zip(found[::2], found[1::2], strict=True))):
            mark = Snapshot(UNCONVERTED, b"")
            proposal = Proposal(user, mark, clock.now(), new_token(), transaction=transaction)
            committed, current, _ = backend.commit([proposal])[0]
            if not committed and current.version == UNCONVERTED:
                raise StoreError("Redis: a user's data could not be migrated yet")
    run([_script(_FINISH, keys, user, UNCONVERTED)])


def _convert(transaction: RedisTransaction, fields: dict[bytes, bytes]) -> bool:
    """False if the data is damaged."""
    entries = [value for name, value in fields.items() if name.startswith(b"e")]
    notes = {name[1:].decode(errors="replace"): fields[name] for name in fields if name.startswith(b"n")}
    try:
        version1.convert(transaction, fields.get(b"state", b""), entries, notes)
    except Damaged:
        return False
    return True
