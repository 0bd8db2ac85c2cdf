# A Prometheus rule file, for clusters that run the controller. It expects job="vramshare-controller".
groups:
- name: vramshare-controller
  rules:
  - alert: VramshareControllerDown
    expr: absent(vramshare_controller_leading == 1)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: No vramshare controller leads, so new GPU pods under a quota wait. Run kubectl vram doctor.
  - alert: VramshareControllerFailing
    expr: sum(increase(vramshare_controller_errors_total[5m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Requests of the vramshare controller keep failing. Its log says which.
  - alert: VramshareQuotaFull
    expr: max by (namespace) (vramshare_quota_waiting_pods) > 0
    for: 1h
    labels: {severity: info}
    annotations:
      summary: Pods in {{ $labels.namespace }} wait for room in its quota of GPU memory. Run kubectl vram explain on them.
