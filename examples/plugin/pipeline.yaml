# Keeps the lines of app.log in app.db, and their events in added.jsonl, all in the folder $FOLDER.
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
  trail:
    type: audit
    folder: ${FOLDER:-.}
    views:
      added: {from: app}
