# Raises an alert when three failed logins are followed by a password change, all within ten minutes.
#
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/logins.sql
#   cdc run -c config/logins.yaml

name: logins

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables: [activity]

streams:
  takeovers:                    # a pattern
    inputs:
      activity: {from: activity, time: happened_at, watermark: 10s}
    # A pattern's rows must follow one another, so all that it does not mention is filtered out first.
    sql: |
      SELECT *
      FROM (SELECT * FROM activity WHERE kind IN ('login_failed', 'password_changed'))
      MATCH_RECOGNIZE (
        PARTITION BY user_id
        ORDER BY happened_at
        MEASURES changed.id AS event_id, FIRST(failed.happened_at) AS began_at, changed.happened_at AS changed_at
        AFTER MATCH SKIP PAST LAST ROW
        PATTERN (failed{3} changed) WITHIN INTERVAL '10' MINUTE
        DEFINE failed AS kind = 'login_failed', changed AS kind = 'password_changed'
      )
    key: [event_id]

sinks:
  search:
    type: elasticsearch
    url: ${ELASTICSEARCH_URL}
    views:
      alerts: {from: takeovers}
