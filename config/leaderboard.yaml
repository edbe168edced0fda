# Ranks the players of leaderboard.sql in Redis. The game writes only to Postgres.
#
#   cdc dev up; set -a; . .cdc/dev/env; set +a      # local servers, if you have none
#   psql "$DATABASE_URL" -f config/leaderboard.sql
#   cdc run -c config/leaderboard.yaml

name: leaderboard

kafka:
  brokers: ${KAFKA_BROKERS}

connectors:
  store:
    type: postgres
    url: ${DATABASE_URL}
    tables:
      - {name: players, exclude: [email]}   # the address never reaches Kafka

sinks:
  cache:
    type: redis
    url: ${REDIS_URL}
    views:
      overall:                  # the top ten: ZRANGE ranking 0 9 REV WITHSCORES
        from: players           # one player's place: ZREVRANK ranking 1
        where: {banned: false}  # a ban takes the player out, and lifting it brings them back
        as: sorted_set
        key: "ranking"
        member: "{id}"
        score: points

      by_league:                # ZRANGE league:gold 0 9 REV WITHSCORES
        from: players
        where: {banned: false}
        as: sorted_set
        key: "league:{league}"  # a promoted player leaves the old league; one with no league is in none
        member: "{id}"
        score: points

      player:                   # the name to show for a member: HGET player:1 name
        from: players
        columns: [name, league]
        as: hash
        key: "player:{id}"
