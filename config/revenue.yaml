# Each shop's revenue for each day in Berlin, equal to the same GROUP BY in Postgres.
#
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/revenue.sql
#   cdc run -c config/revenue.yaml

name: revenue

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables: [orders]

streams:
  daily:
    from: orders
    time: ordered_at
    window: {tumbling: 1d, timezone: Europe/Berlin}
    by: [shop_id]
    compute:
      revenue: sum(price * quantity) FILTER (WHERE NOT cancelled)
      basket: avg(quantity)
      orders: count(*)

sinks:
  search:
    type: elasticsearch
    url: ${ELASTICSEARCH_URL}
    views:
      revenue: {from: daily}
