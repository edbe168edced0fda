# Event sourcing and CQRS. Commands append to the table of balances.sql, and queries read sums from Redis.
#
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/balances.sql
#   cdc run -c config/balances.yaml
#
# Each event has a key of its own, so the topic keeps them all. A read model can be thrown away, or added later:
#
#   redis-cli -u "$REDIS_URL" DEL balance:ada balance:brook
#   cdc rebuild balance -c config/balances.yaml     # replays the topic, and does not read Postgres
#   cdc verify -c config/balances.yaml              # compares every sum with Postgres
#
# A read model lags its events, and the two halves of a transfer arrive one by one. So decide whether an account
# may be overdrawn in Postgres, in the command's own transaction.

name: balances

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables:
      - account_events

sinks:
  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      balance:                  # HGETALL balance:ada
        from: account_events
        as: aggregate
        key: "balance:{account_id}"
        count: events
        sum: {balance: amount}  # an exact decimal, in which each event counts once however often it is delivered

      fees:                     # a second read model of the same events: HGET fees:brook total
        from: account_events
        where: {kind: fee}
        as: aggregate
        key: "fees:{account_id}"
        sum: {total: amount}
