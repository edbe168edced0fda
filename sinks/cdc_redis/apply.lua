-- ARGV: generation, partition, first offset, next offset, then for each change:
-- the row's key, its version, its entry, the number of values, and those values.
local generation, offset_field = ARGV[1], 'offset:' .. ARGV[2]
if not is_generation(generation) then
  return 'replaced'
end
if redis.call('HGET', meta, 'state') == 'clearing' then
  return 'clearing'
end
local stored = tonumber(redis.call('HGET', meta, offset_field) or 0)
if stored < tonumber(ARGV[3]) then
  return 'behind'
end

local now = tonumber(redis.call('TIME')[1])
local at = 5
while at <= #ARGV do
  local row, version, entry, count = ARGV[at], tonumber(ARGV[at + 1]), ARGV[at + 2], tonumber(ARGV[at + 3])
  local held = redis.call('HGET', rows, row)
  held = held and cjson.decode(held)
  if not held or held.g ~= generation or tonumber(held.v) < version then
    if held and held.as then
      take_back[held.as](held)
    elseif held then
      redis.call('ZREM', deleted, row)
    end
    local new = cjson.decode(entry)
    if new.as then
      contribute[new.as](new, at + 4, at + 3 + count)
    else
      redis.call('ZADD', deleted, now, row)
    end
    -- Last: if an ACL refuses a write above, the change must not count as applied when it comes again.
    redis.call('HSET', rows, row, entry)
  end
  at = at + 4 + count
end

if stored < tonumber(ARGV[4]) then
  redis.call('HSET', meta, offset_field, ARGV[4])
end

-- An hour is far past the lifetime of any batch that could still bring an older write.
for _, row in ipairs(redis.call('ZRANGEBYSCORE', deleted, '-inf', now - 3600, 'LIMIT', 0, 1000)) do
  redis.call('HDEL', rows, row)
  redis.call('ZREM', deleted, row)
end
return 'applied'
