name: chaos

kafka:
  brokers: ${KAFKA_BROKERS}
  partitions: 2
  properties:
    session.timeout.ms: 4000      # so that a zombie is replaced sooner
    heartbeat.interval.ms: 1000
    fetch.wait.max.ms: 400        # idle fetches would take most of a small machine

verify: {every: 20s, rate: 4000}   # with no repair, which would hide a fault's damage from the checker

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables: [accounts, orders]
    documents:
      invoice:
        table: orders
        embed:
          account: {table: accounts, columns: [name]}
          lines: {table: lines}

sinks:
  search:
    type: elasticsearch
    url: ${ELASTICSEARCH_URL}
    views:
      accounts: {from: accounts, index: chaos-accounts}
      invoices: {from: invoice, index: chaos-invoices}
  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      order: {from: orders, as: hash, key: "order:{id}"}
      spend: {from: orders, as: aggregate, key: "spend:{account_id}", count: n, sum: {total: amount}}
