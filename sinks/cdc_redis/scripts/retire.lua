-- Puts in a generation that wrote nothing, so that a sweep takes back all the rest.
-- ARGV: its id.
drop_mistyped_bookkeeping()
redis.call('HSET', meta, 'generation', ARGV[1], 'state', 'clearing')
