# Caches the users of sessions.sql by email, and their sessions until they end.
# REDIS_URL may name a single server, or any node of a Redis Cluster.
#
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/sessions.sql
#   cdc run -c config/sessions.yaml

name: sessions

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables: [users, sessions]

sinks:
  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      user:                       # HGETALL user:ada@example.com
        from: users
        as: hash
        key: "user:{email}"       # a unique column: a new email moves the row to a new key

      session:                    # GET session:1
        from: sessions
        as: json
        key: "session:{id}"
        expires_at: valid_until   # a session that has already ended gets no key
