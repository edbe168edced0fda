-- The bookkeeping, whose keys docs/guides/redis.md describes. Any of it may have been damaged by hand.
--
-- A script that fails keeps its earlier writes, so each checks before it writes.
-- Versions and offsets stay strings: Lua compares them exactly below 2^53, but would round them when printing.
local meta, rows, deleted, totals, recounted, deferred, former = unpack(KEYS)

local function type_of(key)
  return redis.call('TYPE', key).ok
end

local function drop_unless(wanted, key)
  local found = type_of(key)
  if found ~= wanted and found ~= 'none' then
    redis.call('UNLINK', key)
  end
end

local function drop_mistyped_bookkeeping()
  for _, key in ipairs(KEYS) do
    drop_unless(key == deleted and 'zset' or 'hash', key)
  end
end

-- Nil where the field is absent, or the key is no hash.
local function field_of(key, field)
  local value = redis.pcall('HGET', key, field)
  if type(value) == 'string' then
    return value
  elseif value and not value.err:find('WRONGTYPE') then
    error(value)
  end
end

local function decoded(text, decode)
  local readable, value = pcall(decode or cjson.decode, text)
  return readable and type(value) == 'table' and value or nil
end

local function is_text(value)
  return type(value) == 'string'
end

local function is_whole_number(value)
  return is_text(value) and value:find('^%d+$') ~= nil
end

local generation, state = field_of(meta, 'generation'), field_of(meta, 'state')
local redefining = field_of(meta, 'next_definition')
local definition = decoded(redefining or field_of(meta, 'definition')) or {}
local rekeyed = field_of(meta, 'rekeyed') -- so the entries of earlier generations are about other rows
-- New totals are partial until every row is in them, so readers keep the old ones.
local withholds_totals = redefining and definition.as == 'aggregate' and state == 'replaying'
local recount = field_of(meta, 'recount')
local clock = redis.call('TIME')
local now_ms = clock[1] * 1000 + math.floor(clock[2] / 1000)

