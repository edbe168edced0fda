# Each user's spend per ten minutes, and the three who have spent most.
#
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/spend.sql
#   cdc run -c config/spend.yaml

name: spend

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables: [payments]

streams:
  spend_10m:
    from: payments
    time: paid_at
    watermark: 3m               # a payment may come this far behind the newest
    window: {tumbling: 10m}
    by: [user_id]
    compute:
      total: sum(amount)
      payments: count(*)
    late: dead_letter           # so windows close, and `cdc dlq list` shows what came too late for one

  top_spenders:                 # top-N
    inputs:
      payments: {from: payments, as: table}   # as a table, so a refund that deletes a row counts too
    sql: |
      SELECT place, user_id, total
      FROM (
        SELECT *, ROW_NUMBER() OVER (ORDER BY total DESC, user_id) AS place
        FROM (SELECT user_id, SUM(amount) AS total FROM payments GROUP BY user_id)
      )
      WHERE place <= 3
    key: [place]

sinks:
  search:
    type: elasticsearch
    url: ${ELASTICSEARCH_URL}
    views:
      spend: {from: spend_10m}
  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      top:                      # HGETALL top:1
        from: top_spenders
        as: hash
        key: "top:{place}"
