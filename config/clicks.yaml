# Joins each search to the clicks of the minute after it, and finds each search's first click.
#
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/clicks.sql
#   cdc run -c config/clicks.yaml

name: clicks

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables: [searches, clicks]

streams:
  search_clicks:                # a stream-stream join
    inputs:
      searches: {from: searches, time: searched_at, watermark: 5s}
      clicks:
        from: clicks
        time: {column: clicked_at, sent: sent_at, received: received_at}   # a phone's clock may be wrong
        watermark: 5s
    sql: |
      SELECT c.id AS click_id, s.id AS search_id, s.terms, c.url, c.clicked_at
      FROM searches s
      JOIN clicks c
        ON c.search_id = s.id
       AND c.clicked_at BETWEEN s.searched_at AND s.searched_at + INTERVAL '1' MINUTE
    key: [click_id]

  first_clicks:                 # deduplication
    inputs:
      clicks:
        from: clicks
        as: events              # so only each search's first click is kept, and old ones can be purged
        time: {column: clicked_at, sent: sent_at, received: received_at}
        watermark: 5s
    sql: |
      SELECT search_id, url, clicked_at
      FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY search_id ORDER BY clicked_at) AS n FROM clicks)
      WHERE n = 1
    key: [search_id]
    state_ttl: 7d               # a search is forgotten after a week, and a click after that would count as its first

sinks:
  search:
    type: elasticsearch
    url: ${ELASTICSEARCH_URL}
    views:
      search_clicks: {from: search_clicks}
  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      first_click:
        from: first_clicks
        as: hash
        key: "first-click:{search_id}"
