-- Puts in a generation that wrote nothing, so that a sweep takes back all the rest.
-- ARGV: its id, and its state.
redis.call('HSET', meta, 'generation', ARGV[1], 'state', ARGV[2])
