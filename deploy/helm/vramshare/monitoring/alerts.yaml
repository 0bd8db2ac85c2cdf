# A Prometheus rule file. It expects job="vramshare" and a node label on every series.
# Two daemons report during an upgrade, so each rule aggregates over them.
groups:
- name: vramshare
  rules:
  - alert: VramshareDaemonDown
    expr: max by (node) (up{job="vramshare"}) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: The daemon on {{ $labels.node }} does not answer. Limits hold, but GPU pods can neither start nor finish ending there.
  - alert: VramshareNoGpus
    expr: max by (node) (up{job="vramshare"}) == 1 unless on (node) vramshare_gpu_healthy
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The daemon on {{ $labels.node }} finds no GPU. Run kubectl vram doctor.
  - alert: VramshareGpuUnhealthy
    expr: min by (node, gpu) (vramshare_gpu_healthy) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.gpu }} on {{ $labels.node }} takes no new claims. The node's Events say why."
  - alert: VramshareWatchdogFailing
    expr: max by (node, gpu) (vramshare_gpu_watchdog_failing) == 1
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: The watchdog cannot see or act on {{ $labels.gpu }} on {{ $labels.node }}. The node's Events say why.
  - alert: VramshareGpuNotShared
    expr: max by (node, gpu) (vramshare_gpu_mode{mode="none", gpu!~"MIG-.*"})
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: No limit can be enforced on {{ $labels.gpu }} on {{ $labels.node }}. Run kubectl vram doctor.
  - alert: VramshareEnforcementOff
    expr: max by (node) (vramshare_gpu_mode{mode="off"})
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: Enforcement is switched off on {{ $labels.node }}, so any pod can take its neighbours' memory.
  - alert: VramshareCallsFailing
    expr: sum by (node, call) (increase(vramshare_call_errors_total[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Claims keep failing to {{ $labels.call }} on {{ $labels.node }}. Run kubectl vram explain on the pods that wait there.
  - alert: VramsharePrepareSlow
    expr: histogram_quantile(0.9, sum by (node, le) (rate(vramshare_call_duration_seconds_bucket{call="prepare"}[10m]))) > 5
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Claims wait for seconds to be prepared on {{ $labels.node }}. Look for pods that are slow to end.
  - alert: VramshareContainerStopped
    expr: sum by (node, action) (increase(vramshare_watchdog_actions_total{action=~"stopped_.*"}[10m])) > 0
    labels: {severity: warning}
    annotations:
      summary: The watchdog stopped a container on {{ $labels.node }}. Its pod has a GpuMemoryExceeded Event.
  - alert: VramshareLimitsChanged
    expr: sum by (node) (increase(vramshare_watchdog_actions_total{action="limit_reset"}[5m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Limits on {{ $labels.node }} keep having to be set again. Look for another program that sets them.
  - alert: VramshareContainerAtCeiling
    expr: max by (node, gpu, namespace, pod, container) (vramshare_container_used_bytes / vramshare_container_ceiling_bytes) > 0.98
    for: 15m
    labels: {severity: info}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.pod }} is about to run out of GPU memory. Raise its request or limit."
