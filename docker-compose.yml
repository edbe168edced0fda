# config/shop.yaml and its four servers, to try on one machine. docs/start/docker.md has the steps.
# Only Postgres has a password, so every port is published on loopback alone.

name: headrace

x-postgres-password: &postgres-password ${POSTGRES_PASSWORD:?write POSTGRES_PASSWORD=... in a file called .env}

x-health: &health
  interval: 10s
  timeout: 10s
  start_period: 3m

services:
  pipeline:
    build: .
    environment:
      DATABASE_URL: postgresql://postgres@postgres:5432/shop
      PGPASSWORD: *postgres-password
      KAFKA_BROKERS: kafka:19092
      ELASTICSEARCH_URL: http://elasticsearch:9200
      REDIS_URL: redis://redis:6379/0
      CDC_WAIT_TOKEN: ${CDC_WAIT_TOKEN:-}   # without one, /wait refuses
    volumes:
      - ./config/shop.yaml:/etc/headrace/cdc.yaml:ro
      - streams:/etc/headrace/.cdc     # a stream's checkpoints
      - cache:/home/headrace/.cache    # Flink, which the first stream downloads
    ports:
      - 127.0.0.1:8642:8642
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_healthy}
      elasticsearch: {condition: service_healthy}
      redis: {condition: service_healthy}
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8642/readyz')
    init: true
    restart: on-failure
    stop_grace_period: 30s      # a process has 25 s to finish its batch
    cap_drop: [ALL]

  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=10GB]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: *postgres-password
    volumes:
      - postgres:/var/lib/postgresql
      - ./config/shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro
    ports:
      - 127.0.0.1:5432:5432
    healthcheck:
      <<: *health
      # By TCP: while the image runs shop.sql, a temporary server answers on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=postgres]

  kafka:
    image: apache/kafka:4.4.0
    environment:
      CLUSTER_ID: aGVhZHJhY2UtY29tcG9zZQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://127.0.0.1:19093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:19093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes:
      - kafka:/var/lib/kafka/data
    ports:
      - 127.0.0.1:9092:9092
    healthcheck:
      <<: *health
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "127.0.0.1:9092"]

  elasticsearch:
    image: elasticsearch:8.19.21
    environment:
      discovery.type: single-node
      xpack.security.enabled: "false"
      ES_JAVA_OPTS: -Xms1g -Xmx1g
    volumes:
      - elasticsearch:/usr/share/elasticsearch/data
    ports:
      - 127.0.0.1:9200:9200
    healthcheck:
      <<: *health
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:9200/_cluster/health?wait_for_status=yellow&timeout=5s"]

  redis:
    image: redis:8.8
    command: [redis-server, --appendonly, "yes"]
    volumes:
      - redis:/data
    ports:
      - 127.0.0.1:6379:6379
    healthcheck:
      <<: *health
      # With -e, an error such as LOADING fails the command.
      test: [CMD, redis-cli, -e, -p, "6379", ping]

volumes:
  streams:
  cache:
  postgres:
  kafka:
  elasticsearch:
  redis:
