# Alert rules for Prometheus. List this file under `rule_files`, and scrape each `cdc run` in a job called headrace.
# Each `runbook` is a section of the manual: put the address of your manual in front of it.
#
# Several instances report the same source and views, so those rules take the worst of them, and fire once.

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

      - alert: HeadraceNoReader
        expr: max by (pipeline, connector) (cdc_connector_reading) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Nothing reads {{ $labels.connector }} of {{ $labels.pipeline }}."
          runbook: docs/operations/runbook.md#the-slot-grows

      - alert: HeadraceSlotGrowing
        expr: max by (pipeline, connector) (cdc_connector_held_bytes) > 5e9  # set it well under max_slot_wal_keep_size
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Postgres holds {{ $value | humanize }}B of WAL for {{ $labels.connector }} of {{ $labels.pipeline }}."
          runbook: docs/operations/runbook.md#the-slot-grows

      - alert: HeadraceReaderLagging
        expr: max by (pipeline, connector) (cdc_connector_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The reader of {{ $labels.connector }} of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind."
          runbook: docs/operations/runbook.md#the-slot-grows

      - alert: HeadraceViewLagging
        # A rebuild starts at the topic's oldest record, so its lag says nothing about what readers see.
        expr: max by (pipeline, sink, view) (cdc_view_lag_seconds unless cdc_view_rebuilding == 1) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sink }}.{{ $labels.view }} of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind."
          runbook: docs/operations/runbook.md#a-view-lags

      - alert: HeadraceViewStuck
        # These are not in the rule above: one that was never set up, and a rebuild that does not move.
        expr: >
          max by (pipeline, sink, view) (cdc_view_set_up) == 0
          or max by (pipeline, sink, view) (changes(cdc_view_records_total[5m]) and cdc_view_rebuilding == 1 and cdc_view_lag_records > 0) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sink }}.{{ $labels.view }} of {{ $labels.pipeline }} is not being filled."
          runbook: docs/operations/runbook.md#a-view-lags

      - alert: HeadraceViewStopped
        expr: max by (pipeline, sink, view) (cdc_view_problem) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.sink }}.{{ $labels.view }} of {{ $labels.pipeline }} is stopped, unreachable or in need of a rebuild."
          runbook: docs/operations/runbook.md#a-table-or-view-is-stopped

      - alert: HeadraceWorkerStopped
        expr: cdc_loop_state{state="stopped"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A worker of {{ $labels.pipeline }} has stopped {{ $labels.loop }}."
          runbook: docs/operations/runbook.md#a-table-or-view-is-stopped

      - alert: HeadraceTableStopped
        expr: max by (pipeline, connector, table) (cdc_table_problem) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} of {{ $labels.pipeline }} cannot be captured as it is."
          runbook: docs/operations/runbook.md#a-table-or-view-is-stopped

      - alert: HeadraceDeadLetters
        expr: >
          max by (pipeline, topic, sink, view) (cdc_view_dead_letters) > 0
          or max by (pipeline, topic) (cdc_table_dead_letters) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the rows of {{ $labels.topic }} could not be written. `cdc dlq list` shows why."
          runbook: docs/operations/runbook.md#dead-letters

      - alert: HeadraceSourceNeedsAttention
        expr: max by (pipeline, connector) (cdc_connector_problem) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.connector }} of {{ $labels.pipeline }} needs attention. A stream may be waiting for its rebuild."
          runbook: docs/operations/runbook.md#a-table-or-view-is-stopped

      - alert: HeadraceStreamHeldBack
        expr: >
          max by (pipeline, stream) (cdc_stream_newest_event_timestamp_seconds - cdc_stream_watermark_timestamp_seconds) > 3600
        for: 15m  # set the hour above to more than your streams' watermark delay
        labels: {severity: warning}
        annotations:
          summary: "The watermark of {{ $labels.stream }} of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind its newest event."
          runbook: docs/operations/runbook.md#a-stream-falls-behind

      - alert: HeadraceStreamLateEvents
        expr: max by (pipeline, stream) (increase(cdc_stream_events_total{outcome="late"}[15m])) > 0  # raise it if you expect some
        labels: {severity: warning}
        annotations:
          summary: "Events came too late for {{ $labels.stream }} of {{ $labels.pipeline }}, and its results lack them."
          runbook: docs/operations/runbook.md#a-stream-falls-behind

      - alert: HeadraceStreamNotCheckpointing
        expr: time() - max by (pipeline, stream) (cdc_stream_checkpoint_timestamp_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }} of {{ $labels.pipeline }} has completed no checkpoint for {{ $value | humanizeDuration }}."
          runbook: docs/operations/runbook.md#a-stream-falls-behind
