-- Treats rows as deleted, unless a worker has written them since. Each keeps its version, so no older write returns.
-- ARGV: the generation, the highest version to withdraw, then the rows.
if generation ~= ARGV[1] then
  return 'replaced'
end
drop_mistyped_bookkeeping()
for at = 3, #ARGV do
  local held = entry_of(ARGV[at])
  if held and tonumber(held.v) <= tonumber(ARGV[2]) then
    write(ARGV[at], held, { entry = cjson.encode({ v = held.v, g = generation }) })
  end
end
return 'withdrawn'
