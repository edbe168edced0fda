-- Applies one page of the changes that were put aside and never overtaken, and returns the next cursor.
-- ARGV: the cursor, and the generation.
if generation ~= ARGV[2] then
  return '0'
end
drop_mistyped_bookkeeping()
local cursor, page = unpack(redis.call('HSCAN', deferred, ARGV[1], 'COUNT', 250))
for at = 1, #page, 2 do
  local row, change = page[at], deferred_change(page[at + 1])
  if change then
    write(row, entry_of(row), change)
  end
  redis.call('HDEL', deferred, row)
end
return cursor
