-- Removes keys of the former settings, unless another worker has begun to write those of the new ones.
-- ARGV: the generation, then the keys.
if generation == ARGV[1] and state == 'clearing' then
  redis.call('UNLINK', unpack(ARGV, 2))
end
