# Alert rules for Prometheus. List this file under `rule_files`, and scrape each `cdc run` in a job called headrace.
# Each `runbook` is a section of the manual: put the address of your manual in front of it.
#
# Several instances report the same source and views, so those rules take the worst of them, and fire once.
# `cdc_cause` names only the step at fault, so an outage fires one alert, and not one for each view that it reaches.

groups:
  - name: headrace
    rules:
      - alert: HeadraceDown
        expr: up{job="headrace"} == 0 or absent(up{job="headrace"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A `cdc run` does not answer. If it was the only reader, WAL is growing and nothing reports it."
          runbook: docs/operations/runbook.md#a-process-is-down-or-stalled

      - alert: HeadraceSourceWritesFailing
        expr: max by (pipeline, connector, table, statement) (cdc_table_writes_failing) == 1
        for: 15s  # a running reader ends it within seconds
        labels: {severity: critical}
        annotations:
          summary: "Your application's UPDATE and DELETE on {{ $labels.table }} are failing now. This statement ends it: {{ $labels.statement }}"
          runbook: docs/operations/runbook.md#your-writes-fail

      - alert: HeadraceStalled
        expr: cdc_loop_state{state="stalled"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.loop }} of {{ $labels.pipeline }} is stalled."
          runbook: docs/operations/runbook.md#a-process-is-down-or-stalled

      - alert: HeadraceCrashing
        expr: increase(cdc_process_restarts_total[15m]) > 3
        labels: {severity: critical}
        annotations:
          summary: "The process {{ $labels.component }} of {{ $labels.pipeline }} keeps crashing."
          runbook: docs/operations/runbook.md#a-process-is-down-or-stalled

      - alert: HeadraceRetrying
        expr: increase(cdc_loop_retries_total[3m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.loop }} of {{ $labels.pipeline }} keeps retrying."
          runbook: docs/operations/runbook.md#a-server-is-unreachable

      - alert: HeadraceBlind
        expr: max by (pipeline, component, part) (cdc_sample_ok) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No instance can measure {{ $labels.component }} of {{ $labels.pipeline }}, so its other alerts cannot fire."
          runbook: docs/operations/runbook.md#a-server-is-unreachable

      - alert: HeadraceSourceNeedsAttention
        expr: max by (pipeline, step, at) (cdc_cause{step="source",state=~"failing|stopped"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The source of {{ $labels.at }} of {{ $labels.pipeline }} cannot be read. `cdc status` says why."
          runbook: docs/operations/runbook.md#a-server-is-unreachable

      - alert: HeadraceNoReader
        expr: max by (pipeline, step, at) (cdc_cause{step="reader",state=~"failing|stopped"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No reader of {{ $labels.at }} of {{ $labels.pipeline }} is working."
          runbook: docs/operations/runbook.md#the-slot-grows

      - alert: HeadraceSlotGrowing
        expr: max by (pipeline, connector) (cdc_connector_held_bytes) > 5e9  # set it well under max_slot_wal_keep_size
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Postgres holds {{ $value | humanize }}B of WAL for {{ $labels.connector }} of {{ $labels.pipeline }}."
          runbook: docs/operations/runbook.md#the-slot-grows

      - alert: HeadraceReaderLagging
        expr: max by (pipeline, step, at) (cdc_cause{step="reader",state="delayed"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The reader of {{ $labels.at }} of {{ $labels.pipeline }} has a delay of over a minute."
          runbook: docs/operations/runbook.md#the-slot-grows

      - alert: HeadraceViewLagging
        expr: max by (pipeline, step, at) (cdc_cause{step="view",state="delayed"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.at }} of {{ $labels.pipeline }} has a delay of over a minute, or its filling stands still."
          runbook: docs/operations/runbook.md#a-view-lags

      - alert: HeadraceViewStuck
        expr: max by (pipeline, step, at) (cdc_cause{state=~"starting|waiting"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.step }} {{ $labels.at }} of {{ $labels.pipeline }} has yet to start. `cdc status` says what it waits for."
          runbook: docs/operations/runbook.md#a-view-lags

      - alert: HeadraceViewStopped
        expr: max by (pipeline, step, at) (cdc_cause{step=~"view|store",state=~"failing|stopped"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.step }} {{ $labels.at }} of {{ $labels.pipeline }} is not being written. `cdc status` says why."
          runbook: docs/operations/runbook.md#a-table-or-view-is-stopped

      - alert: HeadraceWorkerStopped
        expr: cdc_loop_state{state="stopped"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A worker of {{ $labels.pipeline }} has stopped {{ $labels.loop }}."
          runbook: docs/operations/runbook.md#a-table-or-view-is-stopped

      - alert: HeadraceTableStopped
        expr: max by (pipeline, step, at) (cdc_cause{step=~"topic|stream",state=~"failing|stopped"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No change of {{ $labels.pipeline }} gets past {{ $labels.at }}. `cdc status` says why."
          runbook: docs/operations/runbook.md#a-table-or-view-is-stopped

      - alert: HeadraceNotCurrent
        expr: min by (pipeline) (cdc_healthy) == 0
        for: 1h  # set it to more than your longest rebuild
        labels: {severity: warning}
        annotations:
          summary: "Some view of {{ $labels.pipeline }} has not been current for an hour."
          runbook: docs/operations/runbook.md#a-view-lags

      - alert: HeadraceDeadLetters
        expr: >
          max by (pipeline, topic, sink, view) (cdc_view_dead_letters) > 0
          or max by (pipeline, topic) (cdc_table_dead_letters) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the rows of {{ $labels.topic }} could not be written. `cdc dlq list` shows why."
          runbook: docs/operations/runbook.md#dead-letters

      - alert: HeadraceDrift
        expr: max by (pipeline, sink, view) (cdc_view_drift_items) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the items of {{ $labels.sink }}.{{ $labels.view }} of {{ $labels.pipeline }} differ from the source."
          runbook: docs/operations/runbook.md#a-view-has-drifted

      - alert: HeadraceNotVerified
        expr: min by (pipeline, sink, view) (cdc_view_verify_overdue) == 1  # for three times `every`, and an hour at least
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sink }}.{{ $labels.view }} of {{ $labels.pipeline }} has not been proved equal for too long. `cdc status` says why."
          runbook: docs/operations/runbook.md#a-view-is-not-verified

      - alert: HeadraceStreamHeldBack
        expr: >
          max by (pipeline, stream) (cdc_stream_newest_event_timestamp_seconds - cdc_stream_watermark_timestamp_seconds) > 3600
        for: 15m  # set the hour above to more than your streams' watermark delay
        labels: {severity: warning}
        annotations:
          summary: "The watermark of {{ $labels.stream }} of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} older than its newest event."
          runbook: docs/operations/runbook.md#a-stream-falls-behind

      - alert: HeadraceStreamLateEvents
        expr: max by (pipeline, stream) (increase(cdc_stream_events_total{outcome="late"}[15m])) > 0  # raise it if you expect some
        labels: {severity: warning}
        annotations:
          summary: "Events came too late for {{ $labels.stream }} of {{ $labels.pipeline }}, and its results lack them."
          runbook: docs/operations/runbook.md#a-stream-falls-behind

      - alert: HeadraceStreamNotCheckpointing
        expr: max by (pipeline, step, at) (cdc_cause{step="stream",state="delayed"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.at }} of {{ $labels.pipeline }} has a delay of over a minute: Flink is slow, or completes no checkpoint."
          runbook: docs/operations/runbook.md#a-stream-falls-behind
