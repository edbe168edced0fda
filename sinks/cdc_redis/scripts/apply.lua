-- ARGV: generation, partition, first offset, next offset, then for each change:
-- the row's id, its version, its entry, and its values as a MessagePack array.
local offset_field = 'offset:' .. ARGV[2]
if generation ~= ARGV[1] then
  return 'replaced'
elseif state == 'clearing' then
  return 'clearing'
end
local stored = field_of(meta, offset_field)
stored = is_whole_number(stored) and tonumber(stored) or 0
if stored < tonumber(ARGV[3]) then
  return 'behind'
end
drop_mistyped_bookkeeping()

-- For a row that this generation has yet to write. While history is replayed, a change that is older than what readers
-- see, or whose row they do not see, is put aside: a later one will nearly always overtake it.
local function take_over(row, held, change)
  local version, waiting = tonumber(change.version), deferred_change(field_of(deferred, row))
  if waiting and tonumber(waiting.version) >= version then
    return
  elseif state == 'replaying' and (not held or version < tonumber(held.v)) then
    redis.call('HSET', deferred, row, cmsgpack.pack(change))
  else
    write(row, held, change)
    redis.call('HDEL', deferred, row)
  end
end

for at = 5, #ARGV, 4 do
  local row, change = ARGV[at], { version = ARGV[at + 1], entry = ARGV[at + 2], values = cmsgpack.unpack(ARGV[at + 3]) }
  local held = entry_of(row)
  if held and held.g == generation then
    if tonumber(held.v) < tonumber(change.version) then
      write(row, held, change)
    end
  elseif state == 'live' then
    write(row, held, change)
  else
    take_over(row, held, change)
  end
end

if stored < tonumber(ARGV[4]) then
  redis.call('HSET', meta, offset_field, ARGV[4])
end

-- An hour is far past the lifetime of any batch that could still bring an older write.
for _, row in ipairs(redis.call('ZRANGEBYSCORE', deleted, '-inf', clock[1] - 3600, 'LIMIT', 0, 1000)) do
  if not (entry_of(row) or {}).as then
    redis.call('HDEL', rows, row)
  end
  redis.call('ZREM', deleted, row)
end
return 'applied'
