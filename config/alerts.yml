# Alert rules for the job named tiled. docs/metrics.md gives each drop reason its cure.
groups:
  - name: tiled
    rules:
      - alert: TiledDown
        expr: up{job="tiled"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "tiled on {{ $labels.instance }} does not answer. See `journalctl -u tiled`."

      - alert: TiledOutage
        expr: increase(tiled_outage_seconds_total[5m]) > 5
        labels: {severity: critical}
        annotations:
          summary: "No tile served {{ $labels.interface }} for over 5 s of the last 5 minutes."

      - alert: TiledWorkerKeepsRestarting
        expr: increase(tiled_worker_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.interface }} keeps ending. The log says why."

      - alert: TiledFastPathLost
        expr: count by (job, instance, interface) (tiled_tile_info{mode="kernel-only"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} has only the kernel path. `tiled status` says why."

      - alert: TiledNoCarrier
        expr: tiled_carrier == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.interface }} has no carrier. Check its cable and its switch port."

      # Losses come in bursts, so one is enough, and its alert stands for ten minutes.
      # With gro = true, socket_full is a lower bound.
      - alert: TiledLosingPacketsUpstream
        expr: increase(tiled_upstream_dropped_packets_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} loses packets before the tiles: {{ $labels.reason }}."

      # Above a thousandth of a direction's packets, since any network carries some bad ones.
      # A full ring has its own alert, which names the consumer. A denied source is as configured.
      - alert: TiledDroppingPackets
        expr: |
          sum without (tile) (rate(tiled_dropped_packets_total{direction="rx", reason!~"ring_full|handler_off|source_denied|firewall_denied"}[10m]))
            > ignoring (direction, reason) group_left
          0.001 * sum without (tile, path) (rate(tiled_rx_packets_total[10m]))
          or
          sum without (tile) (rate(tiled_dropped_packets_total{direction="tx"}[10m]))
            > ignoring (direction, reason) group_left
          0.001 * sum without (tile) (rate(tiled_accepted_packets_total[10m]))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} drops {{ $labels.direction }} packets: {{ $labels.reason }}."

      # A tile with small batches can be busy all the time, and still take far more.
      - alert: TiledTileSaturated
        expr: |
          rate(tiled_tile_busy_seconds_total[2m]) > 0.9
          and rate(tiled_rx_batch_packets_sum[2m]) > 16 * rate(tiled_rx_batch_packets_count[2m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Tile {{ $labels.tile }} of {{ $labels.interface }} has little time left. Add tiles."

      - alert: TiledConsumerLosingPackets
        expr: increase(tiled_consumer_lost_packets_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} misses packets of {{ $labels.channel }}: {{ $labels.reason }}."

      - alert: TiledConsumerFallingBehind
        expr: tiled_consumer_ring_fill_ratio > 0.8
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The ring of {{ $labels.consumer }} on {{ $labels.channel }} is nearly full."

      - alert: TiledHandlerOff
        expr: tiled_handler_off == 1
        labels: {severity: critical}
        annotations:
          summary: "The handler of {{ $labels.channel }} is off, and its packets are dropped. The log says why."

      # A handler may be all that a channel needs.
      - alert: TiledChannelUnread
        expr: |
          rate(tiled_channel_packets_total[2m]) > 0
          and tiled_channel_consumers + tiled_channel_observers == 0
          unless ignoring (verdict) rate(tiled_handler_packets_total{verdict="pass"}[2m]) == 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.channel }} gets packets, and nobody is attached."

      - alert: TiledRouteMirrorBehind
        expr: tiled_route_mirror_behind == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Routes change faster than tiled follows, so it sends by the kernel path."

      - alert: TiledReloadRefused
        expr: increase(tiled_reloads_total{result="refused"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A reload was refused, so the running config is not the file's. The log says why."
