# Keeps a search index and a cache equal to one Postgres table, which shop.sql creates.
#
#   cdc dev up                             # local servers, if you have none
#   set -a; . .cdc/dev/env; set +a         # the four addresses used below
#   psql "$DATABASE_URL" -f config/shop.sql
#   cdc run -c config/shop.yaml
#
# docs/reference/settings.md lists every key.

name: shop                      # starts the name of every topic, group and slot

kafka:
  brokers: ${KAFKA_BROKERS}     # from the environment; a variable that is not set is an error
  partitions: 4                 # of each new topic: up to this many workers share a view
  history: 7d                   # every event is kept this long, and each row's last one for ever

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables:
      - products                # its topic is shop.store.public.products

sinks:
  search:
    type: elasticsearch
    url: ${ELASTICSEARCH_URL}
    views:
      products:                 # GET /products/_doc/999
        from: products

  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      product:                  # HGETALL product:999
        from: products
        as: hash
        key: "product:{id}"
