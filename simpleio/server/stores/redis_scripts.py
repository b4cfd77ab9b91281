"""The Redis store's keys, and the scripts that lock, read and commit one user's data.

A full Redis refuses a script only if its first write could add data. So the scripts start with a removal
unless they add messages: a full store can still be drained.
"""

import zlib

#: Users are spread over this many hash tags. Each tag has its own indexes, so that a commit is one script.
TAGS = 16
FORMAT_KEY = "simpleio:format"
VERSION = b"1"


def index(name: str, tag: int) -> str:
    return f"simpleio:{{{tag}}}:{name}"


def channel_key(channel: str) -> str:
    return f"simpleio:channel:{channel}"


def keys(user: str) -> list[str]:
    tag = zlib.crc32(user.encode()) % TAGS
    return [index(name, tag) for name in (f"user:{user}", f"lock:{user}", f"next:{user}", "due", "online")]


# The user's hash has the fields `state`, `n<key>` for a note, and `h<number>` and `e<number>` for a
# message's head and entry. ARGV[1] is the transaction's token. A killed worker's lock lasts three seconds.
_NAMES = """
local data, lock, next_up, due, online = unpack(KEYS)
local token, call, LOCK_MS = ARGV[1], redis.call, 3000
"""

_STILL_LOCKED = """
if call('GET', lock) ~= token then return redis.error_reply('the transaction outlasted its lock') end
local function in_chunks(prefix, from, to, act)
    for start = from, to - 1, 1000 do
        local fields = {}
        for seq = start, math.min(start + 1000, to) - 1 do
            fields[#fields + 1] = string.format('%s%d', prefix, seq)
        end
        act(fields)
    end
end
"""

#: ARGV[2] is 1 to book the next turn. Returns nil if another holds it, or the time and the state.
BEGIN = f"""{_NAMES}
local booked = call('GET', next_up)
local mine = not booked or booked == token
if not mine or call('EXISTS', lock) == 1 then
    if mine and ARGV[2] == '1' then
        call('DEL', next_up)
        call('SET', next_up, token, 'PX', 50)
    end
    return false
end
local state, time = call('HGET', data, 'state'), call('TIME')
call('DEL', next_up)
call('SET', lock, token, 'PX', LOCK_MS)
return {{time[1], time[2], state}}
"""

#: ARGV[2] is a note's field; or a prefix, and then the bounds of each span follow.
FETCH = f"""{_NAMES}{_STILL_LOCKED}
if call('PTTL', lock) < LOCK_MS - 500 then call('PEXPIRE', lock, LOCK_MS) end
if #ARGV == 2 then return call('HGET', data, ARGV[2]) end
local values = {{}}
for at = 3, #ARGV, 2 do
    in_chunks(ARGV[2], tonumber(ARGV[at]), tonumber(ARGV[at + 1]), function(fields)
        for _, value in ipairs(call('HMGET', data, unpack(fields))) do values[#values + 1] = value or '' end
    end)
end
return table.concat(values)
"""

#: ARGV[2] is the plan, as JSON. Fields and their values follow.
COMMIT = f"""{_NAMES}{_STILL_LOCKED}
local plan = cjson.decode(ARGV[2])
if not plan.grows then call('DEL', lock) end
for at = 3, #ARGV, 1000 do call('HSET', data, unpack(ARGV, at, math.min(at + 999, #ARGV))) end
call('DEL', lock)
local function remove(fields) call('HDEL', data, unpack(fields)) end
for _, span in ipairs(plan.dropped) do
    in_chunks('h', span[1], span[2], remove)
    in_chunks('e', span[1], span[2], remove)
end
for _, field in ipairs(plan.removed) do call('HDEL', data, field) end
if plan.changed then
    if plan.due == 'inf' then call('ZREM', due, plan.user) else call('ZADD', due, plan.due, plan.user) end
    call(plan.online and 'SADD' or 'SREM', online, plan.user)
end
for _, news in ipairs(plan.news) do call('PUBLISH', plan.channel, news) end
"""

#: Gives up a transaction that has changed nothing.
ABANDON = f"""{_NAMES}
if call('GET', lock) == token then call('DEL', lock) end
"""
