name: ${DEMO_NAME}
kafka:
  brokers: ${KAFKA_BROKERS}
verify: {every: 1m}
connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables: [products]
sinks:
  search:
    type: elasticsearch
    url: ${ELASTICSEARCH_URL}
    views:
      products: {from: products, index: "${DEMO_NAME}-views"}
  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      product: {from: products, as: hash, key: "${DEMO_NAME}-views:{id}"}
