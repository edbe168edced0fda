# Prices each order at the exchange rate of its own time, and keeps each beside its customer as they are now.
#
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/pricing.sql
#   cdc run -c config/pricing.yaml

name: pricing

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables: [orders, rates, customers]

streams:
  priced_orders:                # a temporal stream-table join
    inputs:
      orders: {from: orders, time: ordered_at, watermark: 1m}
      rates: {from: rates, as: table, time: valid_from}
    sql: |
      SELECT o.id, o.currency, o.amount, r.rate, CAST(o.amount * r.rate AS DECIMAL(14, 2)) AS dollars
      FROM orders o
      LEFT JOIN rates FOR SYSTEM_TIME AS OF o.ordered_at AS r ON r.currency = o.currency
    key: [id]

  customer_orders:              # a table-table join, which follows every change on either side
    inputs:
      orders: {from: orders, as: table}
      customers: {from: customers, as: table}
    sql: |
      SELECT o.id, o.amount, c.name AS customer
      FROM orders o
      LEFT JOIN customers c ON c.id = o.customer_id
    key: [id]

sinks:
  search:
    type: elasticsearch
    url: ${ELASTICSEARCH_URL}
    views:
      priced_orders: {from: priced_orders}
  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      order:
        from: customer_orders
        as: hash
        key: "order:{id}"
