# Keeps the lines of app.log in app.db, both in the folder $FOLDER.
name: ${NAME:-logs}
kafka:
  brokers: ${KAFKA_BROKERS}
  partitions: 1
connectors:
  app:
    type: lines
    path: ${FOLDER:-.}/app.log
sinks:
  archive:
    type: sqlite
    path: ${FOLDER:-.}/app.db
    views:
      lines: {from: app}
