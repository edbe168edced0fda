# Semantic search. Each product has a vector of its name and description, which a change of price leaves alone.
#
#   pip install '.[vectors]'
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/kitchen.sql
#   cdc run -c config/kitchen.yaml                  # the first run downloads the model, which has 90 MB
#
# docs/guides/vectors.md has the query with which "something to boil water in" finds the kettle.

name: kitchen

kafka:
  brokers: ${KAFKA_BROKERS}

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
      kitchen:
        from: products
        vectors:
          meaning:
            text: "{name}. {description}"
            model: Xenova/all-MiniLM-L6-v2      # sentence-transformers/all-MiniLM-L6-v2, as ONNX alone
