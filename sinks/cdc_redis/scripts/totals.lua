-- The counts and sums of aggregates, with exact arithmetic on decimal strings of any length, such as '-12.30'.
local LIMB = 14 -- digits that a Lua number adds exactly
local BASE = 1e14

local function is_decimal(text)
  return is_text(text) and (text:find('^%-?%d+$') or text:find('^%-?%d+%.%d+$')) ~= nil
end

local function split_decimal(text)
  return text:match('^(%-?)(%d+)%.?(%d*)$')
end

local function join_decimal(sign, whole, fraction)
  return sign .. whole .. (fraction == '' and '' or '.') .. fraction
end

-- The digits of a + factor * b, which are equally long, and whether that is below zero.
local function add_digits(a, b, factor)
  local limbs, carry = {}, 0
  for limb = #a / LIMB, 1, -1 do
    local first, last = (limb - 1) * LIMB + 1, limb * LIMB
    local sum = tonumber(a:sub(first, last)) + factor * tonumber(b:sub(first, last)) + carry
    carry = sum < 0 and -1 or sum >= BASE and 1 or 0
    limbs[limb] = string.format('%014.0f', sum - carry * BASE)
  end
  return table.concat(limbs), carry < 0
end

local function add_decimals(a, b)
  local sign, a_whole, a_fraction = split_decimal(a)
  local b_sign, b_whole, b_fraction = split_decimal(b)
  local scale = math.max(#a_fraction, #b_fraction)
  local width = math.ceil((math.max(#a_whole, #b_whole) + 1 + scale) / LIMB) * LIMB -- with room for a carry
  local function aligned(whole, fraction)
    return ('0'):rep(width - scale - #whole) .. whole .. fraction .. ('0'):rep(scale - #fraction)
  end
  a, b = aligned(a_whole, a_fraction), aligned(b_whole, b_fraction)
  local digits, below_zero = add_digits(a, b, sign == b_sign and 1 or -1)
  if below_zero then
    sign, digits = b_sign, add_digits(b, a, -1)
  end
  local first, point = digits:find('[1-9]'), width - scale
  return join_decimal(first and sign or '', digits:sub(math.min(first or point, point), point), digits:sub(point + 1))
end

-- A group's true totals: {n: its rows, sums: {field: {total: of the finite amounts, tally: {class: amounts}}}}.
-- An amount's class is its number of decimals, or itself if it is not finite. With these tallies, a sum depends only
-- on the rows that are in the group now, and not on those that have passed through it.
local NOT_FINITE = { NaN = true, Infinity = true, ['-Infinity'] = true }

local function is_table_of(value, is_right)
  if type(value) ~= 'table' then
    return false
  end
  for name, each in pairs(value) do
    if not is_text(name) or not is_right(each) then
      return false
    end
  end
  return true
end

function are_amounts(amounts) -- a local of apply.lua
  return is_table_of(amounts, function(amount) return NOT_FINITE[amount] or is_decimal(amount) end)
end

local function is_count(value)
  return type(value) == 'number' and value > 0 and value < 1e14
end

local function is_sum(sum)
  return type(sum) == 'table' and is_decimal(sum.total) and is_table_of(sum.tally, is_count)
end

local function read_group(hash, key)
  local group = decoded(field_of(hash, key))
  return group and is_count(group.n) and is_table_of(group.sums, is_sum) and group or { n = 0, sums = {} }
end

local function save_groups(hash, groups)
  for key, group in pairs(groups) do
    if group.n > 0 then
      redis.call('HSET', hash, key, cjson.encode(group))
    else
      redis.call('HDEL', hash, key)
    end
  end
end

-- Counts a row in (1) or out (-1) of its group in `groups`, which are read from the hash as they are needed.
local function count_row(hash, groups, entry, direction)
  local group = groups[entry.key] or read_group(hash, entry.key)
  groups[entry.key] = group
  group.n = math.max(group.n + direction, 0)
  for field, amount in pairs(entry.amounts or {}) do
    local sum, class = group.sums[field] or { total = '0', tally = {} }, amount
    if not NOT_FINITE[amount] then
      class = tostring(#select(3, split_decimal(amount)))
      local negated = amount:sub(1, 1) == '-' and amount:sub(2) or '-' .. amount
      sum.total = add_decimals(sum.total, direction > 0 and amount or negated)
    end
    local tally = (sum.tally[class] or 0) + direction
    sum.tally[class] = tally > 0 and tally or nil
    group.sums[field] = next(sum.tally) and sum or nil
  end
end

-- As Postgres prints sum(): with as many decimals as the amount that has most.
local function printed(sum)
  local tally, scale = sum.tally, 0
  if tally.NaN or (tally.Infinity and tally['-Infinity']) then
    return 'NaN'
  end
  for class in pairs(tally) do
    if NOT_FINITE[class] then
      return class
    end
    scale = math.max(scale, is_whole_number(class) and math.min(tonumber(class), #sum.total) or 0)
  end
  local sign, whole, fraction = split_decimal(sum.total)
  return join_decimal(sign, whole, fraction:sub(1, scale))
end

local function fields_of(group)
  local fields = {}
  if is_text(definition.count) then
    fields[definition.count] = string.format('%.0f', group.n)
  end
  for field, sum in pairs(group.sums) do
    fields[field] = printed(sum)
  end
  return group.n > 0 and fields or {}
end

local function publish(key, group)
  if withholds_totals then
    return
  end
  redis.call('UNLINK', key)
  written_over(key)
  for field, value in pairs(fields_of(group)) do
    redis.call('HSET', key, field, value)
  end
  group.published = true -- which a group that was only recounted is not
end

-- Takes the old entry out of its group, and counts the new one into its own. Either may be nil.
function regroup(old, new) -- a local of apply.lua
  local groups, recounted_groups = {}, {}
  if old then
    count_row(totals, groups, old, -1)
    if recount and old.recount == recount then
      count_row(recounted, recounted_groups, old, -1)
    end
  end
  if new then
    count_row(totals, groups, new, 1)
    if recount then
      count_row(recounted, recounted_groups, new, 1)
      new.recount = recount
    end
  end
  for key, group in pairs(groups) do
    publish(key, group)
  end
  -- Last: if an ACL refuses a key above, the amount must not be added twice when the change comes again.
  save_groups(totals, groups)
  save_groups(recounted, recounted_groups)
end

local function publish_saved(key)
  local group = read_group(totals, key)
  publish(key, group)
  save_groups(totals, { [key] = group })
end

function scripts.publish_totals(cursor)
  local next_cursor, page = page_of(totals, cursor, 500)
  for at = 1, #page, 2 do
    publish_saved(page[at])
  end
  return next_cursor
end

-- Adds one page of the rows' entries into new totals, which replace the old at the end. Returns '0' once they have.
-- An entry that has been counted bears the recount's id. So none is counted twice, and a worker that writes meanwhile
-- knows whether to retract it from the new totals too. The cursor is kept here, so that callers share one recount.
function scripts.recount(start, id)
  if start == '0' then
    recount = id
    redis.call('UNLINK', recounted)
    redis.call('HSET', meta, 'recount', recount, 'recount_cursor', '0')
  elseif not recount then
    return '0'
  end
  local cursor, page = page_of(rows, field_of(meta, 'recount_cursor'), 250)
  local groups = {}
  for at = 1, #page, 2 do
    local entry = entry_from(page[at + 1])
    if entry and entry.as and entry.recount ~= recount then
      count_row(recounted, groups, entry, 1)
      entry.recount = recount
      redis.call('HSET', rows, page[at], cjson.encode(entry))
    end
  end
  save_groups(recounted, groups)
  if cursor ~= '0' then
    redis.call('HSET', meta, 'recount_cursor', cursor)
    return cursor
  end
  redis.call('UNLINK', totals)
  if redis.call('EXISTS', recounted) == 1 then
    redis.call('RENAME', recounted, totals)
  end
  redis.call('HDEL', meta, 'recount', 'recount_cursor')
  return '0'
end
