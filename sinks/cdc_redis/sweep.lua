-- Takes back one page of what other generations wrote, and returns the next cursor.
-- ARGV: the generation to keep, the cursor, the state that calls for the sweep, and the state after it.
if not is_generation(ARGV[1]) or redis.call('HGET', meta, 'state') ~= ARGV[3] then
  return '0'
end
local page = redis.call('HSCAN', rows, ARGV[2], 'COUNT', 500)
for at = 1, #page[2], 2 do
  local row, held = page[2][at], cjson.decode(page[2][at + 1])
  if held.g ~= ARGV[1] then
    if held.as then
      take_back[held.as](held)
    end
    redis.call('HDEL', rows, row)
    redis.call('ZREM', deleted, row)
  end
end
if page[1] == '0' then
  redis.call('HSET', meta, 'state', ARGV[4])
end
return page[1]
