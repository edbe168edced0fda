# Product search. Each product of catalog.sql is one document, with its category and its approved reviews.
# A change to any of the three tables updates every document that it touches.
#
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/catalog.sql
#   cdc run -c config/catalog.yaml
#
# Products that one and the same review gives four stars or more, and calls quiet:
#
#   curl "$ELASTICSEARCH_URL/catalog/_search" -H 'content-type: application/json' -d '
#     {"query": {"nested": {"path": "reviews", "query": {"bool": {"must": [
#       {"range": {"reviews.stars": {"gte": 4}}}, {"match": {"reviews.body": "quiet"}}]}}}}}'

name: catalog

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    documents:
      product:                  # its topic is catalog.store.product
        table: products
        embed:                  # joins follow the foreign keys
          category:             # an object, since a product has one
            table: categories
            columns: [name]
          reviews:              # an array, newest first
            table: reviews
            columns: [stars, body]
            order_by: id desc
            where: {approved: true}

sinks:
  search:
    type: elasticsearch
    url: ${ELASTICSEARCH_URL}
    views:
      catalog:
        from: product
        where: {discontinued: false}
        mappings:
          properties:
            reviews: {type: nested}   # or one review's stars could match with another's words
