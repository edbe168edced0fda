-- Adds one page of the rows' entries into new totals, which replace the old at the end. Returns '0' once they have.
--
-- An entry that has been counted bears the recount's id. So none is counted twice, and a worker that writes meanwhile
-- knows whether to take it back from the new totals too. The cursor is kept here, so that callers share one recount.
-- ARGV: '0' to start afresh, the generation, and an id for the recount.
if generation ~= ARGV[2] then
  return '0'
end
drop_mistyped_bookkeeping()
if ARGV[1] == '0' then
  recount = ARGV[3]
  redis.call('UNLINK', recounted)
  redis.call('HSET', meta, 'recount', recount, 'recount_cursor', '0')
elseif not recount then
  return '0'
end

local cursor, page = unpack(redis.call('HSCAN', rows, field_of(meta, 'recount_cursor'), 'COUNT', 250))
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
