# Replaces an application's callbacks: posts paid orders to a webhook, and evicts a post's cached page when it changes.
#
#   cdc dev up                             # local servers, if you have none
#   set -a; . .cdc/dev/env; set +a
#   psql "$DATABASE_URL" -f config/hooks.sql
#   export HOOK_URL=http://127.0.0.1:8000/hook HOOK_SECRET=whsec_$(openssl rand -base64 32)
#   cdc run -c config/hooks.yaml
#
# docs/guides/webhooks.md has a receiver to start with.

name: hooks

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables: [orders, posts]

sinks:
  billing:
    type: webhook
    url: ${HOOK_URL}
    secret: ${HOOK_SECRET}
    views:
      paid:                     # an insert when an order is paid, and a delete when it no longer is
        from: orders
        where: {status: paid}
        columns: [id, total]    # the notes stay here

  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      pages:                    # the application fills page:hello, and Headrace only deletes it
        from: posts
        as: invalidate
        key: "page:{slug}"
