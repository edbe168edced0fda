-- The scripts that only a sharded Redis needs. sharded/writer.py says how they work together.

-- These run in a hash slot that has some of the view's keys.

-- Brings the slot to a generation, unless it has a later one. Returns its state, or 'ahead'.
-- The slot may have missed whole generations, so it decides for itself whether another definition wrote its rows.
function scripts.open(id, epoch, wanted, view_state, redefines, rekeys)
  drop_mistyped_bookkeeping()
  if generation == id then
    return { state, field_of(meta, 'unlisted') }
  elseif number_in(meta, 'epoch') >= tonumber(epoch) then
    return { 'ahead' }
  end
  local is_empty, is_late = redis.call('EXISTS', rows, totals, former) == 0, view_state ~= 'replaying'
  local differs = not is_empty and (is_late or redefining or field_of(meta, 'definition') ~= wanted)
  local new_state = is_empty and is_late and 'live' or 'replaying'
  local fields = { 'generation', id, 'epoch', epoch, 'state', new_state }
  if new_state == 'live' or not (differs or redefines == '1') then
    scripts.create('definition', wanted, unpack(fields))
    return { new_state }
  end
  scripts.create('next_definition', wanted, 'unlisted', 1, unpack(fields))
  if rekeys == '1' or redefines ~= '1' then
    redis.call('HSET', meta, 'rekeyed', 1)
  end
  return { new_state, '1' }
end

-- Applies changes as `scripts.apply` does, if the slot still has the write that was stamped `last`.
-- A `kind` of 'deletes' or 'moves' is for rows that leave the slot. Those that stay all the same count as refused.
function scripts.apply_in_slot(partition, last, stamp, first_offset, view_state, adopt, kind, packed)
  local field = 'written:' .. partition
  local held = tonumber((field_of(meta, field) or ''):match('^%d+')) or 0
  if field_of(meta, 'unlisted') or state == 'replaying' and view_state ~= 'replaying' then
    return 'unopened'
  elseif held < tonumber(last) or held >= tonumber(stamp) then
    return 'unaudited'
  end
  local changes = { cmsgpack.unpack(packed) }
  local refused = apply_changes(changes, adopt == '1', kind == 'moves' and state == 'replaying')
  for at = 1, kind == 'writes' and 0 or #changes, 4 do
    local entry = entry_of(changes[at])
    if entry and entry.as and entry.g == generation and is_newer(entry.v, (version_in(changes[at + 1]))) then
      refused[#refused + 1] = (at - 1) / 4
    end
  end
  redis.call('HSET', meta, field, stamp .. ' ' .. first_offset)
  expire_tombstones()
  return refused
end

-- Returns the next cursor, and the ids and versions of a page of the rows that this generation has put in the slot.
function scripts.held_rows(cursor, part)
  local next_cursor, page = page_of(part == 'rows' and rows or deferred, cursor, 250)
  local held = {}
  for at = 1, #page, 2 do
    local entry = entry_from(part == 'rows' and page[at + 1] or (deferred_change(page[at + 1]) or {}).entry)
    if entry and entry.g == generation then
      held[#held + 1] = { page[at], entry.v }
    end
  end
  return { next_cursor, held }
end

-- These run in the view's home slot, where `rows` holds each row's route: its version `v`, the slot that it goes `to`,
-- and all the `slots` that may hold it. `stamps` has a record for each slot and partition.
local stamps = KEYS[10]
local RECENT_SLOTS = 32
local QUIET_SECONDS = 600 -- well under the hour for which deletes are remembered

local function route_of(row)
  local route = decoded(field_of(rows, row))
  local sound = route and is_whole_number(route.v) and is_table_of(route.slots, tonumber)
  return sound and route or { v = '-1', slots = {} }
end

local function save_route(row, route)
  route.g = generation
  redis.call('HSET', rows, row, cjson.encode(route))
  if next(route.slots) then
    redis.call('ZREM', deleted, row)
  else
    redis.call('ZADD', deleted, clock[1], row)
  end
end

local function set_turn(partition, turn)
  redis.call('HSET', meta, 'turn:' .. partition, string.format('%.0f', turn))
  return turn
end

-- Wraps a step of a batch, which runs only if the step before it was the last thing that happened to the partition.
local function step(run)
  return function(partition, turn)
    if number_in(meta, 'turn:' .. partition) ~= tonumber(turn) then
      return 'displaced'
    end
    drop_mistyped_bookkeeping()
    set_turn(partition, turn + 1)
    return run(partition)
  end
end

function scripts.create_home(...)
  redis.call('UNLINK', rows, deleted, stamps)
  scripts.create(...)
end

-- Ends a generation whose successor Redis has lost here, but not in every slot. Workers then make a new one.
function scripts.abandon()
  redis.call('HSET', meta, 'state', 'abandoned')
end

-- Names a slot that has lost writes, which every audit then reads.
function scripts.suspect(slot)
  redis.call('HSET', meta, 'suspect', slot)
end

-- Starts a batch, if the partition's turn is `known`, or without `exact` is no earlier.
function scripts.begin(partition, first_offset, known, exact)
  drop_mistyped_bookkeeping()
  local turn, offset = number_in(meta, 'turn:' .. partition), number_in(meta, 'offset:' .. partition)
  if turn < tonumber(known) or exact == '1' and turn > tonumber(known) then
    return 'unaudited'
  elseif offset < tonumber(first_offset) then
    return 'behind'
  end
  return { set_turn(partition, turn + 1), offset, state }
end

-- Takes each row's id, version and new slot, if it has one. Returns for each the other slots that may hold it, or 0
-- if the change is outdated.
scripts.route = step(function()
  local others = {}
  for at = 4, #ARGV, 3 do
    local row, version, slot = unpack(ARGV, at, at + 2)
    local route, found = route_of(row), 0
    if tonumber(route.v) < tonumber(version) or route.v == version and (route.to or slot) == slot then
      found, route.v, route.to = {}, version, slot
      for other in pairs(route.slots) do
        found[#found + 1] = other ~= slot and tonumber(other) or nil
      end
      if slot ~= '' then
        route.slots[slot] = 1
      end
      save_route(row, route)
    end
    others[#others + 1] = found
  end
  return others
end)

-- Takes the batch's first offset, and then each slot with its stamp. A record also holds the time, the stamp at which
-- the slot was last quiet, and the offset that ended that: a replay for it need go back no further.
scripts.record = step(function(partition)
  for at = 5, #ARGV, 2 do
    local field, start = ARGV[at] .. ':' .. partition, ARGV[4]
    local last, time, quiet, quiet_until = (field_of(stamps, field) or ''):match('^(%d+) (%d+) (%d+) (%d+)$')
    if not last or clock[1] - time > QUIET_SECONDS then
      quiet, quiet_until = last or '0', start
    elseif tonumber(start) < tonumber(quiet_until) then
      quiet_until = start
    end
    redis.call('HSET', stamps, field, table.concat({ ARGV[at + 1], clock[1], quiet, quiet_until }, ' '))
  end
end)

-- Takes each row's id and version, and a slot that no longer holds it.
scripts.forget_slots = step(function()
  for at = 4, #ARGV, 3 do
    local route = route_of(ARGV[at])
    if route.v == ARGV[at + 1] then
      route.slots[ARGV[at + 2]] = nil
      save_route(ARGV[at], route)
    end
  end
end)

-- Takes the state in which the batch began, its end, and the slots that it wrote last, the newest first.
scripts.commit = step(function(partition)
  if state ~= ARGV[4] then
    return 'displaced' -- the switch may have passed over a slot that this batch opened
  elseif number_in(meta, 'offset:' .. partition) < tonumber(ARGV[5]) then
    redis.call('HSET', meta, 'offset:' .. partition, ARGV[5])
  end
  local recent, seen = {}, {}
  for slot in (ARGV[6] .. ' ' .. (field_of(meta, 'recent') or '')):gmatch('%d+') do
    if not seen[slot] and #recent < RECENT_SLOTS then
      recent[#recent + 1], seen[slot] = slot, true
    end
  end
  redis.call('HSET', meta, 'recent', table.concat(recent, ' '))
  expire_tombstones()
end)

-- Takes each row's id and version, and a slot that was found to have that version of it.
function scripts.add_slots()
  drop_mistyped_bookkeeping()
  for at = 2, #ARGV, 3 do
    local row, version, slot = unpack(ARGV, at, at + 2)
    local route = route_of(row)
    if tonumber(route.v) < tonumber(version) then
      route.v, route.to = version, nil
    end
    route.slots[slot] = 1
    save_route(row, route)
  end
end

-- Goes back to an offset, and displaces any batch in progress. ARGV continues with each slot and the stamp that it has.
function scripts.rewind(partition, offset, latest_turn)
  drop_mistyped_bookkeeping()
  set_turn(partition, math.max(number_in(meta, 'turn:' .. partition), tonumber(latest_turn)) + 1)
  if tonumber(offset) < number_in(meta, 'offset:' .. partition) then
    redis.call('HSET', meta, 'offset:' .. partition, offset)
  end
  for at = 5, #ARGV, 2 do
    local stamp = ARGV[at + 1]
    redis.call('HSET', stamps, ARGV[at] .. ':' .. partition, table.concat({ stamp, clock[1], stamp, offset }, ' '))
  end
end
