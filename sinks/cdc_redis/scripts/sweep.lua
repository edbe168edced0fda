-- Takes back one page of what other generations wrote, and returns the next cursor.
-- ARGV: the cursor, the generation to keep, and the state that calls for the sweep.
if generation ~= ARGV[2] or state ~= ARGV[3] then
  return '0'
end
drop_mistyped_bookkeeping()
local cursor, page = unpack(redis.call('HSCAN', rows, ARGV[1], 'COUNT', 500))
for at = 1, #page, 2 do
  local row, held = page[at], entry_from(page[at + 1])
  if not held or held.g ~= generation then
    replace(held, nil)
    redis.call('HDEL', rows, row)
    redis.call('ZREM', deleted, row)
  end
end
return cursor
