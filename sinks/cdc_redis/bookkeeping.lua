-- What every script shares. A script that fails keeps its earlier writes, so each checks before it writes.
--
-- meta     hash: format, generation, origin, definition, created_ms, state, and offset:<partition>
-- rows     hash: a row's key -> JSON {v: version, g: generation, as: form, key: the key that it wrote}
-- deleted  sorted set: the rows that contribute nothing, by when, so that their versions can be forgotten
--
-- Versions and offsets stay strings: Lua compares them exactly below 2^53, but would round them when printing.
local meta, rows, deleted = KEYS[1], KEYS[2], KEYS[3]

local take_back = {}
local contribute = {}

function take_back.hash(entry)
  redis.call('DEL', entry.key)
end

take_back.json = take_back.hash

function contribute.hash(entry, first, last)
  redis.call('DEL', entry.key)
  redis.call('HSET', entry.key, unpack(ARGV, first, last))
end

function contribute.json(entry, first)
  redis.call('SET', entry.key, ARGV[first])
end

local function is_generation(id)
  return redis.call('HGET', meta, 'generation') == id
end
