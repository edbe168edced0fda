-- Applies changes to a view. `is_newer`, near the end, is the version check that makes a write idempotent.
--
-- `script_source` in bookkeeping.py joins the files and appends a call, such as the one for `RedisView.apply`.
-- Any bookkeeping (docs/guides/redis.md) may be damaged. A failed script keeps its writes, so each checks first.
-- Versions and offsets stay strings: Lua compares them exactly below 2^53, but would round them when printing.
local meta, rows, deleted, totals, recounted, deferred, former, owners, contested = unpack(KEYS)
local scripts = {}
local regroup, are_amounts -- for aggregates, in totals.lua
local take_key, release_key, owner_of -- for keys made from a unique column, in owners.lua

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
  local has_rare_parts = redis.call('EXISTS', recounted, deferred, former, contested) > 0 -- one call in place of four
  for _, key in ipairs(has_rare_parts and KEYS or { meta, rows, deleted, totals, owners, KEYS[10] }) do
    drop_unless(key == deleted and 'zset' or 'hash', key)
  end
end

local function page_of(hash, cursor, count)
  drop_mistyped_bookkeeping()
  return unpack(redis.call('HSCAN', hash, cursor, 'COUNT', count))
end

-- Nil where the field is absent, or the key is not a hash.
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

local function number_in(hash, field)
  local text = field_of(hash, field)
  return is_whole_number(text) and tonumber(text) or 0
end

local generation, state = field_of(meta, 'generation'), field_of(meta, 'state')
-- Fencing: no script runs for a generation that has been replaced.
if ARGV[1] ~= '*' and ARGV[1] ~= (generation or '') then
  return 'replaced'
end
local redefining = field_of(meta, 'next_definition')
local definition = decoded(redefining or field_of(meta, 'definition')) or {}
local rekeyed = field_of(meta, 'rekeyed') -- so the entries of earlier generations are about other rows
-- New totals are partial until every row is in them, so readers keep the old ones.
local withholds_totals = redefining and definition.as == 'aggregate' and state == 'replaying'
local recount = field_of(meta, 'recount')
local clock = redis.call('TIME')
local now_ms = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- `former` lists what earlier definitions wrote and this generation has not written over, which readers keep until it
-- is live. It goes by item, a key or a member of one, since one row's old item can be another row's new one.
local function item_of(key, member)
  return cjson.encode({ key, member })
end

-- The name of the form that wrote the item, or nil.
local function former_form(key, member)
  return redefining and field_of(former, item_of(key, member)) or nil
end

local function written_over(key, member)
  if redefining then
    redis.call('HDEL', former, item_of(key, member))
  end
end

-- Where a set is built while its key still has another type. It then takes the key in one step.
local function staged(key)
  return former .. ':' .. key
end

-- How each form of view adds a row's contribution to the users' keys, and retracts it.
local function read_hash(key) return redis.call('HGETALL', key) end
local function read_string(key) return redis.call('GET', key) end
local function read_member(key, member) return redis.call('SISMEMBER', key, member) == 1 and '' end
local function read_score(key, member) return redis.call('ZSCORE', key, member) end
local forms = {
  hash = { type = 'hash', read = read_hash },
  json = { type = 'string', read = read_string },
  set = { type = 'set', read = read_member, has_members = true, remove = 'SREM' },
  sorted_set = { type = 'zset', read = read_score, has_members = true, remove = 'ZREM' },
  aggregate = { type = 'hash', read = read_hash },
}

-- The key that takes this form's members.
local function target_of(form, key)
  local earlier = forms[former_form(key)]
  return earlier and earlier.type ~= form.type and staged(key) or key
end

local function remove_member(form, key, member)
  if type_of(key) == form.type then
    redis.call(form.remove, key, member)
  end
end

-- Removes a row's item. An aggregate uses `regroup` instead, unless all its rows go.
local function retract(form, entry)
  if form.has_members then
    remove_member(form, target_of(form, entry.key), entry.member)
  else
    redis.call('UNLINK', entry.key)
  end
end

-- A key whose members are listed one by one goes with the last of them.
local function remove_former(item)
  local form, key, member = forms[field_of(former, item)], unpack(decoded(item) or {})
  if form and is_text(key) then
    if form.has_members and is_text(member) then
      remove_member(form, key, member)
    elseif not form.has_members and type_of(key) == form.type then
      redis.call('UNLINK', key)
    end
  end
  redis.call('HDEL', former, item)
end

function forms.hash.add(entry, values)
  redis.call('UNLINK', entry.key)
  for first = 1, #values, 1000 do -- `unpack` fails at about 8,000
    redis.call('HSET', entry.key, unpack(values, first, math.min(first + 999, #values)))
  end
end

function forms.json.add(entry, values)
  redis.call('SET', entry.key, values[1])
end

function forms.set.add(entry)
  local key = target_of(forms.set, entry.key)
  drop_unless('set', key)
  redis.call('SADD', key, entry.member)
end

function forms.sorted_set.add(entry)
  local key = target_of(forms.sorted_set, entry.key)
  drop_unless('zset', key)
  redis.call('ZADD', key, entry.score, entry.member)
end

local function is_time(value)
  return value == nil or is_whole_number(value) and #value < 17
end

-- Whether the time in the row's `expires_at` has come.
local function has_expired(entry)
  return entry.deadline ~= nil and tonumber(entry.deadline) <= now_ms
end

-- Decodes a RowEntry: `v` is its version, `g` its generation, `as` its form (nil for a tombstone). Nil if garbled.
local function entry_from(text)
  local entry = decoded(text)
  if not entry or not is_whole_number(entry.v) then
    return nil
  end
  entry.former = is_text(entry.former) and entry.former or nil
  if entry.as == nil then
    return { v = entry.v, g = entry.g, former = entry.former }
  end
  local form = forms[entry.as]
  local sound = form
    and is_text(entry.key)
    and entry.key:sub(1, 5) ~= '_cdc:'
    and (is_text(entry.member) or not form.has_members)
    and (entry.amounts == nil or are_amounts(entry.amounts))
    and is_time(entry.expires)
    and is_time(entry.deadline)
  return sound and entry or nil
end

local function entry_of(row)
  return entry_from(field_of(rows, row))
end

-- Whether the bookkeeping says that this is there. An aggregate's key belongs to no one row.
local function is_claimed(key, member, old)
  if definition.as == 'aggregate' then
    return field_of(totals, key) ~= nil
  end
  return old ~= nil and old.as == definition.as and old.key == key and (old.member or '') == member
end

-- Whether writing this entry would replace something that the view did not write.
local function is_occupied(old, new)
  if not new.as or has_expired(new) or is_claimed(new.key, new.member or '', old) then
    return false
  end
  local form, found = forms[new.as], type_of(new.key)
  if found == 'none' or new.unique and owner_of(new.key) then
    return false
  elseif not form.has_members or found ~= form.type then
    return not former_form(new.key)
  end
  return form.read(new.key, new.member) and not former_form(new.key, new.member)
end

local function expire(old, new)
  -- A rebuild writes the same version again, which must not lengthen its life.
  local kept = old and old.v == new.v and old.expires
  local latest = math.min(now_ms + (definition.ttl_ms or math.huge), tonumber(new.deadline) or math.huge)
  new.expires = string.format('%.0f', math.min(tonumber(kept) or latest, latest))
  redis.call('PEXPIREAT', new.key, new.expires)
end

-- Replaces the old contribution by the new one. Either may be nil, or a delete.
local function replace(row, old, new, values)
  old, new = old and old.as and old, new and new.as and new
  if definition.as == 'aggregate' and state ~= 'clearing' then
    return regroup(old, new)
  end
  if old and not (new and is_claimed(new.key, new.member or '', old)) then
    if old.unique then
      release_key(row, old.key)
    else
      retract(forms[old.as], old)
    end
  end
  if new then
    if new.unique then
      take_key(row, new, values)
    else
      forms[new.as].add(new, values)
    end
    -- A member of another form was not written over: ours was staged.
    if not new.member or former_form(new.key, new.member) == new.as then
      written_over(new.key, new.member)
    end
    if definition.ttl_ms or new.deadline then
      expire(old, new)
    end
  end
end

-- The row's item under an earlier definition stays, unless the row has been deleted since.
local function carry_former(old, new)
  local form = old and old.former and state == 'replaying' and not rekeyed and field_of(former, old.former)
  if form and form ~= 'aggregate' and not new.as and tonumber(new.v) > tonumber(old.v) then
    remove_former(old.former)
  elseif form then
    new.former = old.former
  end
end

-- Returns false, and changes nothing, if it would replace what the view neither wrote nor `adopts`.
local function write(row, old, change, adopts)
  local new, text = cjson.decode(change.entry), change.entry
  if has_expired(new) then
    new, text = { v = new.v, g = new.g }, nil
  elseif not adopts and is_occupied(old, new) then
    return false
  end
  replace(row, old, new, change.values)
  carry_former(old, new)
  if not new.as then
    redis.call('ZADD', deleted, clock[1], row)
  elseif not (old and old.as) then
    redis.call('ZREM', deleted, row)
  end
  -- Last: if an ACL refuses a write above, the change must not count as applied when it comes again.
  redis.call('HSET', rows, row, not (new.expires or new.recount or new.former) and text or cjson.encode(new))
  return true
end

local function deferred_change(packed)
  local change = packed and decoded(packed, cmsgpack.unpack)
  return change and is_whole_number(change.version) and entry_from(change.entry) and change or nil
end

-- Whether it would replace what readers still see of another row.
local function displaces(old, new)
  local form = new.as and not withholds_totals and former_form(new.key, new.member)
  return form and (form == 'aggregate' or old.former ~= item_of(new.key, new.member))
end

-- Handles a row that this generation has yet to write. During a replay, a change that is older than what readers
-- see, or whose row they do not see, is deferred: a later one will nearly always overtake it.
-- So is the delete of a row that `moves` to another hash slot, where readers may not see it before the switch.
local function write_or_defer(row, old, change, adopts)
  local version, waiting = tonumber(change.version), deferred_change(field_of(deferred, row))
  if waiting and tonumber(waiting.version) >= version then
    return true
  end
  local new = cjson.decode(change.entry)
  local is_early = rekeyed or not old or version < tonumber(old.v) or change.moves
  if state == 'replaying' and (is_early or displaces(old, new)) then
    if not adopts and is_occupied(old, new) then
      return false
    end
    redis.call('HSET', deferred, row, cmsgpack.pack(change))
  elseif write(row, old, change, adopts) then
    redis.call('HDEL', deferred, row)
  else
    return false
  end
  return true
end

-- Removes one page of the entries of rows that were deleted over an hour ago, and returns how many.
-- An hour is far past the lifetime of any batch that could still bring an older write.
local function expire_tombstones()
  local old = redis.call('ZRANGEBYSCORE', deleted, '-inf', clock[1] - 3600, 'LIMIT', 0, 1000)
  for _, row in ipairs(old) do
    if not (entry_of(row) or {}).as then
      redis.call('HDEL', rows, row)
    end
    redis.call('ZREM', deleted, row)
  end
  return #old
end

function scripts.expire_tombstones()
  drop_mistyped_bookkeeping()
  return expire_tombstones()
end

-- Idempotence: a repeated or older change is skipped.
local function is_newer(version, held)
  return tonumber(held) < tonumber(version)
end

-- Returns false if the change is refused, because its key or member is someone else's.
local function apply_change(row, change, adopts)
  local old = entry_of(row)
  if old and old.g == generation then
    return not is_newer(change.version, old.v) or (change.moves and write_or_defer or write)(row, old, change, adopts)
  end
  return (state == 'live' and write or write_or_defer)(row, old, change, adopts)
end

-- Returns the version in the text of an entry, as a worker writes it, and the position of what follows.
local function version_in(entry)
  return entry:match('^{"v":"(%d+)"()')
end

-- Writes the changes at these places as new rows, with one call for all where `write` makes one for each.
-- Returns false, and changes nothing, if any of their keys exists.
local function insert_plain(changes, places, command)
  local ids, keys, entries = {}, {}, {}
  for number, at in ipairs(places) do
    ids[number], keys[number] = changes[at], changes[at + 2]
  end
  if redis.call('EXISTS', unpack(keys)) > 0 then
    return false
  end
  redis.call('ZREM', deleted, unpack(ids))
  local failure
  for number, at in ipairs(places) do
    local answer = redis.pcall(command, keys[number], cmsgpack.unpack(changes[at + 3]))
    if type(answer) == 'table' and answer.err then
      failure = answer -- the keys before it still need their entries, or they would seem to be someone else's
      break
    end
    entries[2 * number - 1], entries[2 * number] = changes[at], changes[at + 1]
  end
  if entries[1] then
    redis.call('HSET', rows, unpack(entries))
  end
  return not failure or error(failure)
end

-- Only for speed: does what `apply_change` would for the plain changes of new rows, and of rows that keep their key.
-- Returns the places of all other changes.
local function apply_plain(changes)
  local command = ({ hash = 'HSET', json = 'SET' })[definition.as]
  local is_allowed = command and state == 'live' and not redefining and not definition.ttl_ms
  local plain, ids, seen, others = {}, {}, {}, {}
  for at = 1, #changes, 4 do
    local row = changes[at]
    if is_allowed and changes[at + 2] ~= '' and not seen[row] then
      plain[#plain + 1], ids[#ids + 1] = at, row
    else
      others[#others + 1] = at
    end
    seen[row] = true
  end
  local is_our_form = plain[1] and cjson.decode(changes[plain[1] + 1]).as == definition.as
  local held = is_our_form and redis.call('HMGET', rows, unpack(ids)) or {}
  local new, entries = {}, {}
  for number, at in ipairs(plain) do
    local old, entry, key = held[number], changes[at + 1], changes[at + 2]
    if old == false then
      new[#new + 1] = at
    else
      local old_version, old_rest = version_in(old or '')
      local version, rest = version_in(entry)
      if not old_version or old:sub(old_rest) ~= entry:sub(rest) then
        others[#others + 1] = at
      elseif is_newer(version, old_version) then
        if command == 'HSET' then
          redis.call('UNLINK', key)
        end
        redis.call(command, key, cmsgpack.unpack(changes[at + 3]))
        entries[#entries + 1], entries[#entries + 2] = changes[at], entry
      end
    end
  end
  if entries[1] then
    redis.call('HSET', rows, unpack(entries))
  end
  if new[1] and not insert_plain(changes, new, command) then
    for _, at in ipairs(new) do
      others[#others + 1] = at
    end
  end
  table.sort(others)
  return others
end

-- `changes` has four strings for each: the row's id, its entry, its key if the change is plain, and its values as a
-- MessagePack array. A plain change makes a whole key that no other row can make, and its array has no header.
-- Returns the numbers, from 0, of the changes that were refused.
local function apply_changes(changes, adopts, moves)
  local refused = {}
  drop_mistyped_bookkeeping()
  for _, at in ipairs(apply_plain(changes)) do
    local row, entry, key, packed = unpack(changes, at, at + 3)
    local values = key == '' and cmsgpack.unpack(packed) or { cmsgpack.unpack(packed) }
    local change = { version = version_in(entry), entry = entry, values = values, moves = moves or nil }
    if not apply_change(row, change, adopts) then
      refused[#refused + 1] = (at - 1) / 4
    end
  end
  return refused
end

-- Applies a range of one partition, and stores its end as the offset.
function scripts.apply(partition, first_offset, next_offset, adopt, packed)
  local offset_field = 'offset:' .. partition
  local stored = number_in(meta, offset_field)
  if field_of(meta, 'unlisted') then
    return 'unlisted'
  elseif stored < tonumber(first_offset) then
    return 'behind'
  end
  local refused = apply_changes({ cmsgpack.unpack(packed) }, adopt == '1')
  if stored < tonumber(next_offset) then
    redis.call('HSET', meta, offset_field, next_offset)
  end
  expire_tombstones()
  return refused
end
