-- The scripts that start, rebuild and remove a generation. Those that take a cursor do one page, and return the next.

-- Says that the view is about to use a template, or with an empty layout that it no longer is.
function scripts.claim(layout)
  drop_unless('hash', meta)
  if layout == '' then
    redis.call('HDEL', meta, 'claim', 'claimed_us')
  elseif field_of(meta, 'claim') ~= layout then
    redis.call('HSET', meta, 'claim', layout, 'claimed_us', string.format('%s%06d', clock[1], clock[2]))
  end
end

-- Takes the new meta's fields and values.
function scripts.create(...)
  redis.call('UNLINK', meta, recounted, deferred)
  redis.call('HSET', meta, ...)
  if field_of(meta, 'next_definition') then
    redis.call('UNLINK', totals)
  end
end

-- Returns the state that the generation is then in.
function scripts.advance(from, to)
  if state ~= from then
    return state
  end
  redis.call('HSET', meta, 'state', to)
  if to == 'live' and redefining then
    redis.call('HSET', meta, 'definition', redefining)
    redis.call('HDEL', meta, 'next_definition', 'former_layouts', 'rekeyed')
  end
  return to
end

-- Whether one of the views with these bookkeeping prefixes has written the same item, or may have for all we can read.
local function is_shared(row, old, prefixes)
  for _, prefix in ipairs(prefixes) do
    if not redis.acl_check_cmd('HGET', prefix .. 'rows', row) then
      return true
    end
    local theirs = entry_from(field_of(prefix .. 'rows', row)) or {}
    local listed = field_of(prefix .. 'former', item_of(old.key, old.member))
    if listed or field_of(prefix .. 'totals', old.key) or theirs.key == old.key and theirs.member == old.member then
      return true
    end
  end
end

-- Lists in `former` what the rows wrote under earlier definitions, unless a view with one of the prefixes shares it.
-- Each entry keeps its version, so that the replay of older changes takes no reader back in time.
function scripts.list_former(cursor, ...)
  if not field_of(meta, 'unlisted') then
    return '0'
  end
  local next_cursor, page = page_of(rows, cursor, 250)
  for at = 1, #page, 2 do
    local row, old = page[at], entry_from(page[at + 1])
    if old and old.as then
      local item = old.former and field_of(former, old.former) and old.former or nil
      if type_of(old.key) == forms[old.as].type and not is_shared(row, old, { ... }) then
        redis.call('HSET', former, item_of(old.key), old.as, item_of(old.key, old.member), old.as)
        item = item or item_of(old.key, old.member)
      end
      redis.call('UNLINK', staged(old.key)) -- of a rebuild that was given up
      if old.unique then
        forget_owners(old.key)
      end
      -- Only a hash slot that has lost its meta has entries of this generation here. They must be written again.
      local written_by = old.g ~= generation and old.g or ''
      redis.call('HSET', rows, row, cjson.encode({ v = old.v, g = written_by, former = item }))
    end
  end
  if next_cursor == '0' then
    redis.call('HDEL', meta, 'unlisted')
  end
  return next_cursor
end

-- Applies the deferred changes that no later one overtook. Stops at a row whose item someone else has written since.
-- The deletes of rows that have moved to another hash slot are left, unless `moves`.
function scripts.apply_deferred(cursor, adopts, moves)
  local next_cursor, page = page_of(deferred, cursor, 250)
  for at = 1, #page, 2 do
    local row, change, old = page[at], deferred_change(page[at + 1]), entry_of(page[at])
    if not (change and change.moves) or moves == '1' then
      local is_due = change and not (old and old.g == generation and tonumber(old.v) >= tonumber(change.version))
      if is_due and not write(row, old, change, adopts == '1') then
        return 'occupied ' .. row
      end
      redis.call('HDEL', deferred, row)
    end
  end
  return next_cursor
end

-- Removes what other generations wrote, unless a view with one of the prefixes shares it.
function scripts.sweep(cursor, required_state, ...)
  if state ~= required_state then
    return '0'
  end
  local next_cursor, page = page_of(rows, cursor, 500)
  for at = 1, #page, 2 do
    local row, old = page[at], entry_from(page[at + 1])
    if not old or old.g ~= generation then
      if not (old and old.as and is_shared(row, old, { ... })) then
        replace(row, old, nil)
      end
      redis.call('HDEL', rows, row)
      redis.call('ZREM', deleted, row)
    elseif old.former then
      old.former = nil
      redis.call('HSET', rows, row, cjson.encode(old))
    end
  end
  return next_cursor
end

-- Removes the 'members' or 'keys' that earlier definitions wrote and no row has written over.
function scripts.sweep_former(cursor, required_state, part)
  if state ~= required_state then
    return '0'
  end
  local next_cursor, page = page_of(former, cursor, 500)
  for at = 1, #page, 2 do
    local key, member = unpack(decoded(page[at]) or {})
    if is_text(key) and type_of(staged(key)) ~= 'none' then
      redis.call('RENAME', staged(key), key)
      written_over(key)
    end
    if member or part == 'keys' then
      remove_former(page[at])
    end
  end
  return next_cursor
end

-- How many of the given rows readers see.
function scripts.served(...)
  local count = 0
  for _, row in ipairs({ ... }) do
    local old = entry_of(row) or {}
    local written = old.as and not withholds_totals and (tonumber(old.expires) or math.huge) > now_ms
    if written or old.former and field_of(former, old.former) then
      count = count + 1
    end
  end
  return count
end

-- Puts in a generation that wrote nothing, so that a sweep removes all the rest. It takes more fields for the meta.
function scripts.retire(id, ...)
  drop_mistyped_bookkeeping()
  redis.call('HSET', meta, 'generation', id, 'state', 'clearing', ...)
end

-- Removes the keys that a view had adopted, while it is being destroyed.
function scripts.unlink_adopted(...)
  if state == 'clearing' then
    redis.call('UNLINK', ...)
  end
end
