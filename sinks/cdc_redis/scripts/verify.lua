-- The scripts of `cdc verify`. `read` and `repair` take items of four values each: key, member, row and flags.
-- The flags say that there is a member (m), that there is a row (r), and that the key is under our template and no
-- other view's (o), or is if it has our type (t).
local MAX_ANSWER_BYTES = 4 * 1024 * 1024
local form = forms[definition.as]

local function is_covered(key, flags)
  return flags:find('o') or flags:find('t') and type_of(key) == form.type
end

local function odd_expiry(key, expires)
  local at = redis.call('PEXPIRETIME', key)
  if not definition.ttl_ms then
    return at ~= -1 and 'is set to expire'
  elseif at == -1 then
    return 'never expires'
  end
  return (at ~= (expires or at) or at > now_ms + definition.ttl_ms) and 'expires at the wrong time'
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

local function read(key, member, whole_key, expires)
  local found = type_of(key)
  if found == 'none' then
    return expires and expires <= now_ms and 'expired', ''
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

-- Returns how many items fit into one answer, and for each of those that exists: its number, its stored version, what is
-- odd about it, and its value.
function scripts.read()
  local found, size = {}, 0
  for at = 2, #ARGV, 4 do
    if size >= MAX_ANSWER_BYTES then
      return { (at - 2) / 4, found }
    end
    local key, member, row, flags = unpack(ARGV, at, at + 3)
    local old = flags:find('r') and entry_of(row) or nil
    local claimed = is_claimed(key, member, old)
    if claimed or is_covered(key, flags) then
      local expires = claimed and old and tonumber(old.expires) or nil
      local oddity, value = read(key, member, not flags:find('m'), expires)
      if oddity then
        found[#found + 1] = { (at - 2) / 4, old and old.v or '', oddity, value }
        size = size + #(type(value) == 'table' and table.concat(value) or value)
      end
    end
  end
  return { (#ARGV - 1) / 4, found }
end

-- Brings items in line with the bookkeeping, as far as that can be done without their rows, and lowers any version
-- above the highest, if that is given. Returns how many extra keys it left, since the view did not write them.
function scripts.repair(highest_version, adopt)
  drop_mistyped_bookkeeping()
  local highest, adopts, left = tonumber(highest_version), adopt == '1', 0
  for at = 4, #ARGV, 4 do
    local key, member, row, flags = unpack(ARGV, at, at + 3)
    local old = flags:find('r') and entry_of(row) or nil
    if old and highest and tonumber(old.v) > highest then
      old.v = highest_version
      redis.call('HSET', rows, row, cjson.encode(old))
    end
    local claimed, covered = is_claimed(key, member, old), is_covered(key, flags)
    local ours = covered and adopts
    if covered and not (claimed or ours) and type_of(key) ~= 'none' and (flags:find('m') or not form.has_members) then
      left = left + 1
    end
    if definition.as == 'aggregate' then
      if claimed or ours then
        local group = read_group(totals, key)
        publish(key, group)
        save_groups(totals, { [key] = group })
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
