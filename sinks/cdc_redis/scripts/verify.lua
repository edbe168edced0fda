-- The scripts of `cdc verify`. `read` and `repair` take items of four values each: key, member, row and flags.
-- The flags say that there is a member (m), that there is a row (r) or that the key's owner is its row (u), and that
-- the key is under our template and no other view's (o), or is if it has our type (t).
local MAX_ANSWER_BYTES = 4 * 1024 * 1024
local form = forms[definition.as]

local function row_of(key, row, flags)
  return flags:find('r') and row or flags:find('u') and owner_of(key) or nil
end

local function lower_version(row, highest_version)
  local entry = decoded(field_of(rows, row))
  if entry and is_whole_number(entry.v) and tonumber(entry.v) > tonumber(highest_version) then
    entry.v = highest_version
    redis.call('HSET', rows, row, cjson.encode(entry))
  end
end

local function is_covered(key, flags)
  return flags:find('o') or flags:find('t') and type_of(key) == form.type
end

local function odd_expiry(key, expires)
  local at = redis.call('PEXPIRETIME', key)
  if not (definition.ttl_ms or expires) then
    return at ~= -1 and 'is set to expire'
  elseif at == -1 then
    return 'never expires'
  end
  return (at ~= (expires or at) or at > now_ms + (definition.ttl_ms or math.huge)) and 'expires at the wrong time'
end

-- Whether an aggregate's key was written from other totals than there are now. If so it may still be right, but its
-- group's next change would make it wrong.
local function has_lost_bookkeeping(key)
  local group = read_group(totals, key)
  if not group.published then
    for field, value in pairs(fields_of(group)) do
      if field_of(key, field) ~= value then
        return true
      end
    end
  end
  return group.n == 0 or type_of(rows) ~= 'hash'
end

-- Only a `ttl` excuses an absent key. Whether `expires_at` does depends on the row as it is in the source.
local function read(key, member, whole_key, entry)
  local found, expires = type_of(key), tonumber(entry.expires)
  if found == 'none' then
    return expires and expires <= now_ms and entry.expires ~= entry.deadline and 'expired', ''
  elseif found ~= form.type then
    return whole_key and 'type', found
  elseif not whole_key then
    local value = form.read(key, member)
    return value and '', value
  elseif form.has_members then
    return odd_expiry(key), ''
  end
  local lost = definition.as == 'aggregate' and has_lost_bookkeeping(key)
  return odd_expiry(key, expires) or lost and 'lacks bookkeeping' or '', form.read(key)
end

-- Returns how many items fit into one answer, its size, and for each item that exists: its number, its stored version,
-- what is odd about it, its value, and its row's `expires_at`. A hash slot with no bookkeeping needs the definition.
function scripts.read(assumed_definition)
  if not generation then
    definition = decoded(assumed_definition)
    form = forms[definition.as]
  end
  local found, size = {}, 0
  for at = 3, #ARGV, 4 do
    if size >= MAX_ANSWER_BYTES then
      return { (at - 3) / 4, size, found }
    end
    local key, member, row, flags = unpack(ARGV, at, at + 3)
    row = row_of(key, row, flags)
    local old = row and entry_of(row)
    local claimed = is_claimed(key, member, old)
    if flags:find('u') and field_of(contested, key) then
      found[#found + 1] = { (at - 3) / 4, '', 'contested', '', '' }
    elseif claimed or is_covered(key, flags) then
      local entry = claimed and old or {}
      local oddity, value = read(key, member, not flags:find('m'), entry)
      if oddity then
        found[#found + 1] = { (at - 3) / 4, old and old.v or '', oddity, value, entry.deadline or '' }
        size = size + #(type(value) == 'table' and table.concat(value) or value)
      end
    end
  end
  return { (#ARGV - 2) / 4, size, found }
end

-- Takes keys of a hash or JSON view and their rows, as two arrays of MessagePack. Returns the rows' entries, the values
-- of the keys that fit into one answer, and its size. A hash comes as MessagePack. A key that is absent, is set to
-- expire or has another type has no value, and is left to `read`.
function scripts.read_plain(packed_keys, packed_rows)
  local entries = redis.pcall('HMGET', rows, unpack(cmsgpack.unpack(packed_rows)))
  local command, values, size = definition.as == 'hash' and 'HGETALL' or 'GET', {}, 0
  redis.setresp(3) -- in which a hash is a map
  for number, key in ipairs(cmsgpack.unpack(packed_keys)) do
    local value = redis.call('PEXPIRETIME', key) == -1 and redis.pcall(command, key)
    if type(value) == 'table' then
      value = value.map and cmsgpack.pack(value.map)
    end
    values[number], size = value or false, size + (value and #value or 0)
    if size >= MAX_ANSWER_BYTES then
      break
    end
  end
  redis.setresp(2)
  return { entries.err and {} or entries, values, size }
end

-- For `cdc why`: an aggregate's fields as its totals give them, and at the same moment its key's type and fields.
function scripts.read_total(key)
  local recorded, found = {}, type_of(key)
  for field, value in pairs(fields_of(read_group(totals, key))) do
    table.insert(recorded, field)
    table.insert(recorded, value)
  end
  return { recorded, found, found == 'hash' and read_hash(key) or {} }
end

-- Brings items in line with the bookkeeping, as far as that can be done without their rows, and lowers any version
-- above the highest, if that is given. Returns how many extra keys it left, since the view did not write them.
function scripts.repair(highest_version, adopt)
  drop_mistyped_bookkeeping()
  local adopts, left = adopt == '1', 0
  for at = 4, #ARGV, 4 do
    local key, member, row, flags = unpack(ARGV, at, at + 3)
    if flags:find('u') and field_of(contested, key) then
      settle(key)
    end
    row = row_of(key, row, flags)
    if row and highest_version ~= '' then
      lower_version(row, highest_version)
    end
    local old = row and entry_of(row)
    local claimed, covered = is_claimed(key, member, old), is_covered(key, flags)
    local ours = covered and adopts
    if covered and not (claimed or ours) and type_of(key) ~= 'none' and (flags:find('m') or not form.has_members) then
      left = left + 1
    end
    if definition.as == 'aggregate' then
      if claimed or ours then
        publish_saved(key)
      end
    elseif form.has_members and not flags:find('m') then
      if ours then
        drop_unless(form.type, key)
        redis.call('PERSIST', key)
      end
    elseif claimed and form.has_members then
      pcall(form.add, old) -- fails for a garbled score, which the row's next change replaces
      redis.call('PERSIST', key)
    elseif ours and not claimed then
      retract(form, { key = key, member = member })
    end
  end
  return left
end

function scripts.lower_versions(highest_version, ...)
  drop_mistyped_bookkeeping()
  for _, row in ipairs({ ... }) do
    lower_version(row, highest_version)
  end
end

-- Treats the given rows as deleted, unless a worker has written them since. Each keeps its version as a tombstone.
function scripts.withdraw(highest_version, ...)
  drop_mistyped_bookkeeping()
  for _, row in ipairs({ ... }) do
    local old = entry_of(row)
    if old and tonumber(old.v) <= tonumber(highest_version) then
      write(row, old, { entry = cjson.encode({ v = old.v, g = generation }) })
    end
  end
end
