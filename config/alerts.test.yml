# promtool test rules alerts.test.yml
# Each alert is quiet at first, then fires for the bad series alone.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: TiledDown
    interval: 1m
    input_series:
      - series: 'up{job="tiled", instance="a"}'
        values: '1 1 0 0 0'
      - series: 'up{job="other", instance="b"}'
        values: '0x4'
    alert_rule_test:
      - {alertname: TiledDown, eval_time: 2m}
      - alertname: TiledDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: tiled, instance: a}
            exp_annotations:
              summary: "tiled on a does not answer. See `journalctl -u tiled`."

  - name: TiledOutage
    interval: 1m
    input_series:
      - series: 'tiled_outage_seconds_total{interface="eth0"}'
        values: '0x5 30'
      - series: 'tiled_outage_seconds_total{interface="eth1"}'
        values: '0x5 0.5'
    alert_rule_test:
      - {alertname: TiledOutage, eval_time: 5m}
      - alertname: TiledOutage
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, interface: eth0}
            exp_annotations:
              summary: "No tile served eth0 for over 5 s of the last 5 minutes."

  - name: TiledWorkerKeepsRestarting
    interval: 1m
    input_series:
      - series: 'tiled_worker_restarts_total{interface="eth0"}'
        values: '0x15 1+1x5'
    alert_rule_test:
      - {alertname: TiledWorkerKeepsRestarting, eval_time: 16m}
      - alertname: TiledWorkerKeepsRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, interface: eth0}
            exp_annotations:
              summary: "The worker of eth0 keeps ending. The log says why."

  - name: TiledFastPathLost
    interval: 1m
    input_series:
      - series: 'tiled_tile_info{interface="eth0", tile="0", mode="kernel-only"}'
        values: '1x3'
      - series: 'tiled_tile_info{interface="eth0", tile="1", mode="kernel-only"}'
        values: '1x3'
      - series: 'tiled_tile_info{interface="eth1", tile="0", mode="copy"}'
        values: '1x3'
    alert_rule_test:
      - {alertname: TiledFastPathLost, eval_time: 1m}
      - alertname: TiledFastPathLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, interface: eth0}
            exp_annotations:
              summary: "eth0 has only the kernel path. `tiled status` says why."

  - name: TiledNoCarrier
    interval: 1m
    input_series:
      - series: 'tiled_carrier{interface="eth0"}'
        values: '1 0 0 0'
      - series: 'tiled_carrier{interface="eth1"}'
        values: '1 0 1 1'
    alert_rule_test:
      - {alertname: TiledNoCarrier, eval_time: 1m}
      - alertname: TiledNoCarrier
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, interface: eth0}
            exp_annotations:
              summary: "eth0 has no carrier. Check its cable and its switch port."

  - name: TiledLosingPacketsUpstream
    interval: 1m
    input_series:
      - series: 'tiled_upstream_dropped_packets_total{interface="eth0", reason="socket_full"}'
        values: '0x6 5 5'
      - series: 'tiled_upstream_dropped_packets_total{interface="eth0", reason="card_error"}'
        values: '9x8'
    alert_rule_test:
      - {alertname: TiledLosingPacketsUpstream, eval_time: 4m}
      - alertname: TiledLosingPacketsUpstream
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, interface: eth0, reason: socket_full}
            exp_annotations:
              summary: "eth0 loses packets before the tiles: socket_full."

  - name: TiledDroppingPackets
    interval: 1m
    input_series:
      - series: 'tiled_rx_packets_total{interface="eth0", tile="0", path="fast"}'
        values: '0+100000x8'
      - series: 'tiled_accepted_packets_total{interface="eth0", tile="0"}'
        values: '0+100x8'
      - series: 'tiled_dropped_packets_total{interface="eth0", tile="0", direction="rx", reason="checksum"}'
        values: '0x6 1600 1600'
      - series: 'tiled_dropped_packets_total{interface="eth0", tile="0", direction="rx", reason="malformed"}'
        values: '0+50x8'
      - series: 'tiled_dropped_packets_total{interface="eth0", tile="0", direction="rx", reason="ring_full"}'
        values: '0+900x8'
      - series: 'tiled_dropped_packets_total{interface="eth0", tile="0", direction="tx", reason="no_route"}'
        values: '0x6 40 40'
    alert_rule_test:
      - {alertname: TiledDroppingPackets, eval_time: 4m}
      - alertname: TiledDroppingPackets
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, interface: eth0, direction: rx, reason: checksum}
            exp_annotations:
              summary: "eth0 drops rx packets: checksum."
          - exp_labels: {severity: warning, interface: eth0, direction: tx, reason: no_route}
            exp_annotations:
              summary: "eth0 drops tx packets: no_route."

  - name: TiledTileSaturated
    interval: 1m
    input_series:
      - series: 'tiled_tile_busy_seconds_total{interface="eth0", tile="0"}'
        values: '0+58x13'
      - series: 'tiled_rx_batch_packets_sum{interface="eth0", tile="0"}'
        values: '0+6000x13'
      - series: 'tiled_rx_batch_packets_count{interface="eth0", tile="0"}'
        values: '0+100x13'
      - series: 'tiled_tile_busy_seconds_total{interface="eth0", tile="1"}'
        values: '0+58x13'
      - series: 'tiled_rx_batch_packets_sum{interface="eth0", tile="1"}'
        values: '0+200x13'
      - series: 'tiled_rx_batch_packets_count{interface="eth0", tile="1"}'
        values: '0+100x13'
    alert_rule_test:
      - {alertname: TiledTileSaturated, eval_time: 9m}
      - alertname: TiledTileSaturated
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, interface: eth0, tile: "0"}
            exp_annotations:
              summary: "Tile 0 of eth0 has little time left. Add tiles."

  - name: TiledConsumerLosingPackets
    interval: 1m
    input_series:
      - series: 'tiled_consumer_lost_packets_total{channel="quotes", consumer="slow", reason="ring_full"}'
        values: '0x3 9 9 9'
      - series: 'tiled_consumer_lost_packets_total{channel="quotes", consumer="quick", reason="ring_full"}'
        values: '7x6'
    alert_rule_test:
      - {alertname: TiledConsumerLosingPackets, eval_time: 2m}
      - alertname: TiledConsumerLosingPackets
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, channel: quotes, consumer: slow, reason: ring_full}
            exp_annotations:
              summary: "slow misses packets of quotes: ring_full."

  - name: TiledConsumerFallingBehind
    interval: 1m
    input_series:
      - series: 'tiled_consumer_ring_fill_ratio{channel="quotes", consumer="slow"}'
        values: '0.9x3'
      - series: 'tiled_consumer_ring_fill_ratio{channel="quotes", consumer="bursty"}'
        values: '1 0 1 0'
    alert_rule_test:
      - {alertname: TiledConsumerFallingBehind, eval_time: 1m}
      - alertname: TiledConsumerFallingBehind
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, channel: quotes, consumer: slow}
            exp_annotations:
              summary: "The ring of slow on quotes is nearly full."

  - name: TiledHandlerOff
    interval: 1m
    input_series:
      - series: 'tiled_handler_off{channel="ntp"}'
        values: '0 0 1'
    alert_rule_test:
      - {alertname: TiledHandlerOff, eval_time: 1m}
      - alertname: TiledHandlerOff
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, channel: ntp}
            exp_annotations:
              summary: "The handler of ntp is off, and its packets are dropped. The log says why."

  - name: TiledChannelUnread
    interval: 1m
    input_series:
      - series: 'tiled_channel_packets_total{channel="ntp"}'
        values: '0+9x13'
      - series: 'tiled_channel_consumers{channel="ntp"}'
        values: '0x13'
      - series: 'tiled_channel_observers{channel="ntp"}'
        values: '0x13'
      - series: 'tiled_handler_packets_total{channel="ntp", verdict="pass"}'
        values: '0x13'
      - series: 'tiled_channel_packets_total{channel="quotes"}'
        values: '0+9x13'
      - series: 'tiled_channel_consumers{channel="quotes"}'
        values: '0x13'
      - series: 'tiled_channel_observers{channel="quotes"}'
        values: '0x13'
      - series: 'tiled_channel_packets_total{channel="watched"}'
        values: '0+9x13'
      - series: 'tiled_channel_consumers{channel="watched"}'
        values: '0x13'
      - series: 'tiled_channel_observers{channel="watched"}'
        values: '1x13'
    alert_rule_test:
      - {alertname: TiledChannelUnread, eval_time: 9m}
      - alertname: TiledChannelUnread
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: info, channel: quotes}
            exp_annotations:
              summary: "quotes gets packets, and nobody is attached."

  - name: TiledRouteMirrorBehind
    interval: 1m
    input_series:
      - series: 'tiled_route_mirror_behind'
        values: '1 0 1x6'
    alert_rule_test:
      - {alertname: TiledRouteMirrorBehind, eval_time: 6m}
      - alertname: TiledRouteMirrorBehind
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Routes change faster than tiled follows, so it sends by the kernel path."

  - name: TiledReloadRefused
    interval: 1m
    input_series:
      - series: 'tiled_reloads_total{result="refused"}'
        values: '0 0 0 1'
      - series: 'tiled_reloads_total{result="applied"}'
        values: '0+1x3'
    alert_rule_test:
      - {alertname: TiledReloadRefused, eval_time: 2m}
      - alertname: TiledReloadRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, result: refused}
            exp_annotations:
              summary: "A reload was refused, so the running config is not the file's. The log says why."
