-- Keys that are made from a unique column, and not from the row's own key. Rows can hold such a key in turn, and
-- their changes come in any order, so for a while two rows may both make it. If the column is not unique, that lasts.
--
-- A key exists only while exactly one row makes it, and `owners` names that row. Otherwise it is listed in
-- `contested`, and each rival's values wait in a hash of their own until one is left. So the outcome depends on the
-- rows alone, and not on the order of their changes.
local function rivals_of(key)
  return contested .. ':' .. key
end

-- The row's entry, if it makes this key. Entries are the truth, so a stale owner or rival does no harm.
local function entry_making(key, row)
  local entry = row and entry_of(row)
  return entry and entry.unique and entry.key == key and not has_expired(entry) and entry or nil
end

function owner_of(key) -- a local of apply.lua
  local row = field_of(owners, key)
  return entry_making(key, row) and row or nil
end

local function give_to_owner(row, entry, values)
  if #values > 0 then
    forms[entry.as].add(entry, values)
  end
  redis.call('HSET', owners, entry.key, row)
end

-- Takes a row out of a contest, and ends that if one rival at most is left. Returns whether it goes on.
local function settle(key, leaving)
  local rivals = rivals_of(key)
  drop_unless('hash', rivals)
  if leaving then
    redis.call('HDEL', rivals, leaving)
  end
  local some, dropped
  repeat
    some, dropped = redis.call('HRANDFIELD', rivals, 2), 0
    for _, row in ipairs(some) do
      dropped = dropped + (entry_making(key, row) and 0 or redis.call('HDEL', rivals, row))
    end
  until dropped == 0
  if #some == 2 then
    return true
  elseif #some == 1 and state ~= 'clearing' then
    local entry = entry_of(some[1])
    give_to_owner(some[1], entry, decoded(field_of(rivals, some[1]), cmsgpack.unpack) or {})
    if entry.expires then
      redis.call('PEXPIREAT', key, entry.expires)
    end
  end
  redis.call('UNLINK', rivals)
  redis.call('HDEL', contested, key)
  return false
end

function take_key(row, new, values) -- a local of apply.lua
  local key, form, since = new.key, forms[new.as], field_of(contested, new.key)
  if not (since and settle(key, row)) then
    local owner = field_of(owners, key)
    if owner == row or not entry_making(key, owner) then
      return give_to_owner(row, new, values)
    end
    local held = type_of(key) == form.type and form.read(key) or {}
    redis.call('UNLINK', key, rivals_of(key))
    redis.call('HSET', rivals_of(key), owner, cmsgpack.pack(is_text(held) and { held } or held))
    redis.call('HSET', contested, key, since or clock[1])
    redis.call('HDEL', owners, key)
  end
  redis.call('HSET', rivals_of(key), row, cmsgpack.pack(values))
end

function release_key(row, key) -- a local of apply.lua
  if field_of(contested, key) then
    settle(key, row)
  elseif (owner_of(key) or row) == row then -- a row takes back only what it still owns
    redis.call('UNLINK', key)
    redis.call('HDEL', owners, key)
  end
end

local function forget_owners(key)
  redis.call('UNLINK', rivals_of(key))
  redis.call('HDEL', owners, key)
  redis.call('HDEL', contested, key)
end

-- Ends the contests whose rivals have expired, or have lost their entries.
function scripts.settle_contests(cursor)
  local next_cursor, page = page_of(contested, cursor, 250)
  for at = 1, #page, 2 do
    settle(page[at])
  end
  return next_cursor
end

-- How many keys are contested, if some have been for this many seconds. Otherwise 0.
function scripts.count_contested(seconds)
  if type_of(contested) == 'hash' then
    local some = redis.call('HRANDFIELD', contested, 20, 'WITHVALUES')
    for at = 2, #some, 2 do
      if (tonumber(some[at]) or 0) <= clock[1] - seconds then
        return redis.call('HLEN', contested)
      end
    end
  end
  return 0
end
