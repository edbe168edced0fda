-- ARGV: the generation that this one replaces (empty for none), then the new meta's fields and values.
if (redis.call('HGET', meta, 'generation') or '') == ARGV[1] then
  redis.call('DEL', meta)
  redis.call('HSET', meta, unpack(ARGV, 2))
end
