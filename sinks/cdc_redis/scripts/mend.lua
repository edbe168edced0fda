-- Brings keys or members in line with the bookkeeping, as far as that can be done without their rows.
-- ARGV: the generation, the highest version to leave (empty for any), then places of four values each.
if generation ~= ARGV[1] then
  return 'replaced'
end
drop_mistyped_bookkeeping()
local form, highest = forms[definition.as], tonumber(ARGV[2])

for at = 3, #ARGV, 4 do
  local key, member, row, flags = unpack(ARGV, at, at + 3)
  local held = flags:find('r') and entry_of(row) or nil
  if held and highest and tonumber(held.v) > highest then
    held.v = ARGV[2]
    redis.call('HSET', rows, row, cjson.encode(held))
  end

  local claimed, ours = is_claimed(key, member, held), is_ours(key, flags)
  if definition.as == 'aggregate' then
    if claimed or ours then
      local group = read_group(totals, key)
      publish(key, group)
      save_groups(totals, { [key] = group })
    end
  elseif form.has_members and not flags:find('m') then
    if ours then
      drop_unless(form.type, key)
      redis.call('PERSIST', key)
    end
  elseif claimed and form.has_members then
    pcall(form.add, held) -- fails for a garbled score, which the row's next change replaces
  elseif ours and not claimed then
    form.take_back({ key = key, member = member })
  end
end
return 'mended'
