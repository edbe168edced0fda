-- How each form of view adds a row's contribution to the users' keys, and takes it back.
local VALUES_A_COMMAND = 1000 -- `unpack` fails at about 8,000

local function unlink(entry)
  redis.call('UNLINK', entry.key)
end

local function remover(wanted, command)
  return function(entry)
    if type_of(entry.key) == wanted then
      redis.call(command, entry.key, entry.member)
    end
  end
end

local forms = {
  hash = { type = 'hash', take_back = unlink },
  json = { type = 'string', take_back = unlink },
  set = { type = 'set', has_members = true, take_back = remover('set', 'SREM') },
  sorted_set = { type = 'zset', has_members = true, take_back = remover('zset', 'ZREM') },
  aggregate = { type = 'hash', take_back = unlink }, -- only when all its rows go; otherwise see `regroup`
}

function forms.hash.add(entry, values)
  unlink(entry)
  for first = 1, #values, VALUES_A_COMMAND do
    redis.call('HSET', entry.key, unpack(values, first, math.min(first + VALUES_A_COMMAND - 1, #values)))
  end
end

function forms.json.add(entry, values)
  redis.call('SET', entry.key, values[1])
end

function forms.set.add(entry)
  drop_unless('set', entry.key)
  redis.call('SADD', entry.key, entry.member)
end

function forms.sorted_set.add(entry)
  drop_unless('zset', entry.key)
  redis.call('ZADD', entry.key, entry.score, entry.member)
end

-- Nil for one that is absent or garbled.
local function entry_from(text)
  local entry = decoded(text)
  if not entry or not is_whole_number(entry.v) then
    return nil
  elseif entry.as == nil then
    return { v = entry.v, g = entry.g }
  end
  local form = forms[entry.as]
  local sound = form
    and is_text(entry.key)
    and entry.key:sub(1, 5) ~= '_cdc:'
    and (is_text(entry.member) or not form.has_members)
    and (entry.amounts == nil or is_table_of(entry.amounts, is_amount))
    and (entry.expires == nil or is_whole_number(entry.expires) and #entry.expires < 17)
  return sound and entry or nil
end

local function entry_of(row)
  return entry_from(field_of(rows, row))
end

-- Whether the bookkeeping says that this is there. An aggregate's key belongs to no one row.
local function is_claimed(key, member, held)
  if definition.as == 'aggregate' then
    return field_of(totals, key) ~= nil
  end
  return held ~= nil and held.as == definition.as and held.key == key and (held.member or '') == member
end

-- Whether it is ours whatever the bookkeeping says. places.py sets the flags.
local function is_ours(key, flags)
  return flags:find('o') or flags:find('t') and type_of(key) == forms[definition.as].type
end

local function expire(held, new)
  -- A rebuild writes the same version again, which must not lengthen its life.
  local kept = held and held.v == new.v and held.expires
  local latest = now_ms + definition.ttl_ms
  new.expires = string.format('%.0f', math.min(tonumber(kept) or latest, latest))
  redis.call('PEXPIREAT', new.key, new.expires)
end

-- Replaces the held contribution by the new one. Either may be nil, or a delete.
local function replace(held, new, values)
  held, new = held and held.as and held, new and new.as and new
  if definition.as == 'aggregate' and state ~= 'clearing' then
    return regroup(held, new)
  end
  if held and not (new and is_claimed(new.key, new.member or '', held)) then
    forms[held.as].take_back(held)
  end
  if new then
    forms[new.as].add(new, values)
    if definition.ttl_ms then
      expire(held, new)
    end
  end
end

local function write(row, held, change)
  local new = cjson.decode(change.entry)
  replace(held, new, change.values)
  if not new.as then
    redis.call('ZADD', deleted, clock[1], row)
  elseif not (held and held.as) then
    redis.call('ZREM', deleted, row)
  end
  -- Last: if an ACL refuses a write above, the change must not count as applied when it comes again.
  redis.call('HSET', rows, row, (new.expires or new.recount) and cjson.encode(new) or change.entry)
end

local function deferred_change(packed)
  local change = packed and decoded(packed, cmsgpack.unpack)
  return change and is_whole_number(change.version) and entry_from(change.entry) and change or nil
end

