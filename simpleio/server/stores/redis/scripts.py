"""The store's Redis keys, and the scripts that read and commit records.

Records are spread over hash tags. A script declares its Redis keys, all of one tag, as a cluster requires.
Each name here follows ``simpleio:{<tag>}:v3:``, where workers of the first two formats do not look.

    record:<key>     hash: `state`, which starts with its version; `e<number>`, entries; `n<key>`, notes
    order:<key>      sorted set of the entries' fields, by status and then number
    expiry:<key>     the same fields, by when they expire
    held:<key>       the lock, which is taken only after repeated conflicts
    schedule         sorted set of the keys of all the tag's records, by when they are due
    reserved         set of those of their keys that begin with `RESERVED`, and so are no mailbox's
    presence         sorted set of its online users, by when they go offline
    sweeper          which process is tidying its due records, for a moment
    bodies           hash of the bodies that are kept apart from their entries
    references       hash of how many entries have each body
    format           absent, until a later format's migration sets it: then every script on the tag fails

The first tag also has these, so that one script can change a membership in both directions:

    members:<name>   set of a channel's members
    joined:<user>    set of a user's channels
    heartbeats       hash of each process's running requests
    heartbeat-times  sorted set of those processes, by the time of their heartbeat

A full Redis refuses a script only if its first write could add data. So the scripts start with a removal
unless they add messages: a full store can still be drained.
"""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

TAGS = 16
FORMAT_KEY = "simpleio:format"
VERSION = b"3"
STATUS_SPAN = 2**50  # an entry's score in `order` is its status times this, plus its number


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


def tag_of(key: str) -> int:
    return zlib.crc32(key.encode()) % TAGS


def tagged(tag: int, name: str) -> str:
    return f"simpleio:{{{tag}}}:v3:{name}"


def on_tag(which: Script, redis_keys: Sequence[str], *arguments: object) -> tuple[Any, ...]:
    """The command that runs one of this module's scripts. It adds the key of their tag's format."""
    fence = redis_keys[0].partition("}")[0] + "}:v3:format"
    return (which, len(redis_keys) + 1, *redis_keys, fence, *arguments)


def channel_key(channel: str) -> str:
    return tagged(0, f"members:{channel}")


def member_keys(user: str, channels: Iterable[str]) -> list[str]:
    return [tagged(0, f"joined:{user}"), *map(channel_key, channels)]


HEARTBEAT_KEYS = tagged(0, "heartbeats"), tagged(0, "heartbeat-times")


def tag_keys(tag: int) -> list[str]:
    prefix = tagged(tag, "")
    return [prefix + name for name in ("schedule", "reserved", "presence", "bodies", "references")]


def record_keys(tag: int, key: str) -> list[str]:
    prefix = tagged(tag, "")
    return [f"{prefix}{kind}:{key}" for kind in ("record", "order", "expiry", "held")]


# `current` gives the version, which is a token of 12 characters, followed by the state; or nothing at all for
# an absent record. What is plainly damaged reads as "?", which no state can be decoded from.
_COMMON = """
local call = redis.call
local format = call('GET', table.remove(KEYS))
if format then return redis.error_reply('ERR the store now has the format ' .. format .. ', not 3') end
local function current(record)
    local value = redis.pcall('HGET', record, 'state')
    if not value then return '' end
    if type(value) == 'table' or not value:sub(1, 12):find('^[%w_-]+$') then return '?' end
    return value
end
local function clock()
    local time = call('TIME')
    return time[1] * 1000000 + time[2]
end
local function in_chunks(command, name, values)
    for at = 1, #values, 1000 do call(command, name, unpack(values, at, math.min(at + 999, #values))) end
end
"""

#: KEYS are records. Returns the time in microseconds, and each one's `current`.
READ = Script(f"""{_COMMON}
local answer = {{clock()}}
for at, record in ipairs(KEYS) do answer[at + 1] = current(record) end
return answer
""")

#: Runs the command ARGV[1] on KEYS[1], with the rest of ARGV.
COMMAND = Script(f"""{_COMMON}
return call(ARGV[1], KEYS[1], unpack(ARGV, 2))
""")

#: KEYS are `member_keys`. ARGV is SADD or SREM, the user, and the channels.
MEMBERSHIP = Script(f"""{_COMMON}
for at = 2, #KEYS do
    call(ARGV[1], KEYS[1], ARGV[at + 1])
    call(ARGV[1], KEYS[at], ARGV[2])
end
""")

#: KEYS are `HEARTBEAT_KEYS`. ARGV is the origin, its requests or nothing, and the seconds for which a
#: heartbeat is kept. The keys have no expiry, since a full Redis may evict those that do.
HEARTBEAT = Script(f"""{_COMMON}
local heartbeats, times = unpack(KEYS)
local now = clock()
local ended = call('ZRANGEBYSCORE', times, '-inf', string.format('%.0f', now - ARGV[3] * 1000000))
ended[#ended + 1] = ARGV[1]
in_chunks('HDEL', heartbeats, ended)
in_chunks('ZREM', times, ended)
if ARGV[2] == '' then return end
call('HSET', heartbeats, ARGV[1], ARGV[2])
call('ZADD', times, string.format('%.0f', now), ARGV[1])
""")

#: KEYS are `HEARTBEAT_KEYS`. ARGV is an origin and one request. If the heartbeat names it, returns its age in
#: microseconds, by the clock that wrote it, which may have stepped back.
SINCE_HEARTBEAT = Script(f"""{_COMMON}
local requests = call('HGET', KEYS[1], ARGV[1])
if not requests or not requests:find(ARGV[2], 1, true) then return false end
return math.abs(clock() - call('ZSCORE', KEYS[2], ARGV[1]))
""")

#: KEYS are a tag's schedule and sweeper. ARGV is the lag, the limit and the process's token. Returns each
#: due record's key, and its due time less the present one. For the next quarter of a second other processes
#: are given none, so that they do not all tidy the same records.
DUE = Script(f"""{_COMMON}
local schedule, sweeper = unpack(KEYS)
local holder, now = call('GET', sweeper), clock() / 1000000
if holder and holder ~= ARGV[3] then return {{}} end
local until_ = string.format('%.6f', now - ARGV[1])
local found = call('ZRANGEBYSCORE', schedule, '-inf', until_, 'WITHSCORES', 'LIMIT', 0, ARGV[2])
if #found == 0 then return found end
call('DEL', sweeper)
call('SET', sweeper, ARGV[3], 'PX', 250)
for at = 2, #found, 2 do found[at] = string.format('%.6f', found[at] - now) end
return found
""")

#: KEYS[1] is a tag's schedule. ARGV is a record's key, and in how many seconds it is due.
POSTPONE = Script(f"""{_COMMON}
call('ZADD', KEYS[1], 'XX', string.format('%.6f', clock() / 1000000 + ARGV[2]), ARGV[1])
""")

#: KEYS are a tag's. Returns how many mailboxes it has.
COUNT = Script(f"""{_COMMON}
return call('ZCARD', KEYS[1]) - call('SCARD', KEYS[2])
""")

#: KEYS[1] is a tag's presence. Returns those who are online.
ONLINE = Script(f"""{_COMMON}
return call('ZRANGEBYSCORE', KEYS[1], string.format('(%.6f', clock() / 1000000), 'inf')
""")

#: KEYS are a record's, and ARGV[1] is a token. Returns the time and, unless another has the lock, `current`.
#: A killed worker's lock lasts three seconds.
LOCK = Script(f"""{_COMMON}
local record, _, _, held = unpack(KEYS)
local holder = call('GET', held)
if holder and holder ~= ARGV[1] then return {{clock()}} end
call('DEL', held)
call('SET', held, ARGV[1], 'PX', 3000)
return {{clock(), current(record)}}
""")

#: KEYS are a record's, and then its tag's bodies. ARGV is the version, what to fetch, and the details.
#: Returns 0 and `current` if the version is stale. Otherwise 1 and the values; entries come as one
#: MessagePack array, or as nil if an index names one that is missing.
FETCH = Script(f"""{_COMMON}
local record, order, expiry, _, bodies = unpack(KEYS)
local value, what = current(record), ARGV[2]
if value:sub(1, 12) ~= ARGV[1] then return {{0, value}} end
local fields = {{}}
if what == 'order' or what == 'expiry' then
    fields = call('ZRANGEBYSCORE', what == 'order' and order or expiry, ARGV[3], ARGV[4], 'LIMIT', 0, ARGV[5])
else
    fields = cjson.decode(ARGV[3])
end
local values, source = {{}}, what == 'bodies' and bodies or record
for at = 1, #fields, 1000 do
    for _, found in ipairs(call('HMGET', source, unpack(fields, at, math.min(at + 999, #fields)))) do
        if found or what == 'bodies' or what == 'notes' then values[#values + 1] = found end
    end
end
if what == 'bodies' or what == 'notes' then return {{1, values}} end
if what ~= 'entries' and #values < #fields then return {{1, false}} end
return {{1, struct.pack('>BI4', 0xdd, #values) .. table.concat(values)}}
""")

#: KEYS are a tag's, and then each record's. ARGV[1] is the plan as JSON, ARGV[2] is the values of all the
#: fields to set, end to end, and the new bodies follow. Returns the time, and for each record 1 if it is
#: committed, or else its `current`.
COMMIT = Script(f"""{_COMMON}
local schedule, reserved, presence, bodies, references = unpack(KEYS, 1, 5)
local plan, time, offset, counts = cjson.decode(ARGV[1]), clock(), 0, {{}}

local function write(key, change, is_new, start, record, order, expiry)
    if is_new or change.forget then call('UNLINK', record, order, expiry) end
    for body, count in pairs(change.references) do counts[body] = (counts[body] or 0) + count end
    if change.forget then
        call('ZREM', schedule, key)
        call('SREM', reserved, key)
        call('ZREM', presence, key)
        return
    end
    local fields = change.fields
    for at = 2, #fields, 2 do
        local length = fields[at]
        fields[at] = ARGV[2]:sub(start + 1, start + length)
        start = start + length
    end
    in_chunks('HSET', record, fields)
    in_chunks('ZADD', order, change.order)
    in_chunks('ZADD', expiry, change.expiry)
    in_chunks('HDEL', record, change.dropped)
    in_chunks('ZREM', order, change.dropped)
    in_chunks('ZREM', expiry, change.dropped)
    in_chunks('HDEL', record, change.dropped_notes)
    call('ZADD', schedule, change.due, key)
    if is_new and change.is_reserved then call('SADD', reserved, key) end
    if change.online then call('ZADD', presence, change.online, key) else call('ZREM', presence, key) end
end

local answer = {{time}}
for number, proposal in ipairs(plan.proposals) do
    local record, order, expiry, held = unpack(KEYS, 4 * number + 2, 4 * number + 5)
    local value, change, holder = current(record), proposal.change, call('GET', held)
    local is_ours = holder == proposal.lock
    local is_current = value:sub(1, 12) == proposal.version
    local is_timely = math.abs(time / 1000000 - proposal.now) <= proposal.tolerance
    local is_free = not change or not holder or is_ours
    answer[number + 1] = value
    if is_current and is_timely and is_free then
        if change then
            -- The first write decides whether a full Redis refuses: this one adds nothing, but might have.
            local room = plan.grows and redis.pcall('SET', held, '', 'XX')
            call('DEL', held)
            if type(room) == 'table' and room.err then return room end
            write(proposal.key, change, value == '', offset, record, order, expiry)
        end
        for _, news in ipairs(proposal.announcements) do
            call('PUBLISH', plan.channels .. news[1], news[2] .. ' ' .. proposal.key)
        end
        answer[number + 1] = 1
    end
    if is_ours then call('DEL', held) end
    if change then offset = offset + change.length end
end

for body, count in pairs(counts) do
    if call('HINCRBY', references, body, count) <= 0 then
        call('HDEL', references, body)
        call('HDEL', bodies, body)
    elseif plan.bodies[body] then
        call('HSETNX', bodies, body, ARGV[plan.bodies[body]])
    end
end
return answer
""")
