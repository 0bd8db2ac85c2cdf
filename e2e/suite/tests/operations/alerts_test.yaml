# Cases for `promtool test rules`. Each has series that must raise an alert, beside some that must not.
rule_files: [../../../../deploy/helm/vramshare/monitoring/alerts.yaml]
tests:
- name: a node needs one daemon that answers, and a GPU
  input_series:
  - {series: 'up{job="vramshare", node="down"}', values: 0x20}
  - {series: 'up{job="vramshare", node="empty"}', values: 1x20}
  - {series: 'up{job="vramshare", node="upgrading", instance="old"}', values: 0x20}
  - {series: 'up{job="vramshare", node="upgrading", instance="new"}', values: 1x20}
  - {series: 'vramshare_gpu_healthy{node="upgrading", gpu="GPU-a"}', values: 1x20}
  - {series: 'up{job="other", node="other"}', values: 0x20}
  promql_expr_test:
  - {expr: &firing 'count by (alertname, node) (ALERTS{alertstate="firing"})', eval_time: 4m, exp_samples: []}
  - expr: *firing
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="VramshareDaemonDown", node="down"}', value: 1}
    - {labels: '{alertname="VramshareNoGpus", node="empty"}', value: 1}

- name: an unhealthy GPU is named once, and a short fault not at all
  input_series:
  - {series: 'vramshare_gpu_healthy{node="a", gpu="GPU-a", instance="old"}', values: 0x10}
  - {series: 'vramshare_gpu_healthy{node="a", gpu="GPU-a", instance="new"}', values: 0x10}
  - {series: 'vramshare_gpu_healthy{node="a", gpu="GPU-b"}', values: 1x7 0x2}
  alert_rule_test:
  - alertname: VramshareGpuUnhealthy
    eval_time: 10m
    exp_alerts:
    - exp_labels: {severity: critical, node: a, gpu: GPU-a}
      exp_annotations: {summary: GPU-a on a takes no new claims. The node's Events say why.}

- name: a watchdog that keeps failing, but not one that recovers
  input_series:
  - {series: 'vramshare_gpu_watchdog_failing{node="blind", gpu="GPU-a"}', values: 1x5}
  - {series: 'vramshare_gpu_watchdog_failing{node="recovered", gpu="GPU-b"}', values: 1x2 0x2}
  promql_expr_test:
  - expr: *firing
    eval_time: 5m
    exp_samples: [{labels: '{alertname="VramshareWatchdogFailing", node="blind"}', value: 1}]

- name: GPUs without enforcement, apart from MIG instances
  input_series:
  - {series: 'vramshare_gpu_mode{node="none", gpu="GPU-a", mode="none"}', values: 1x60}
  - {series: 'vramshare_gpu_mode{node="off", gpu="GPU-b", mode="off"}', values: 1x60}
  - {series: 'vramshare_gpu_mode{node="old-driver", gpu="GPU-c", mode="interposer"}', values: 1x60}
  - {series: 'vramshare_gpu_mode{node="mig", gpu="MIG-d", mode="none"}', values: 1x60}
  promql_expr_test:
  - expr: *firing
    eval_time: 1h
    exp_samples:
    - {labels: '{alertname="VramshareGpuNotShared", node="none"}', value: 1}
    - {labels: '{alertname="VramshareEnforcementOff", node="off"}', value: 1}

- name: calls that keep failing or waiting
  input_series:
  - {series: 'vramshare_call_errors_total{node="failing", call="prepare"}', values: 0+1x20}
  - {series: 'vramshare_call_errors_total{node="once", call="prepare"}', values: 0x17 1x2}
  - {series: 'vramshare_call_duration_seconds_bucket{node="slow", call="prepare", le="3.2805"}', values: 0+1x20}
  - {series: 'vramshare_call_duration_seconds_bucket{node="slow", call="prepare", le="9.8415"}', values: 0+2x20}
  - {series: 'vramshare_call_duration_seconds_bucket{node="slow", call="prepare", le="+Inf"}', values: 0+2x20}
  - {series: 'vramshare_call_duration_seconds_bucket{node="fast", call="prepare", le="3.2805"}', values: 0+2x20}
  - {series: 'vramshare_call_duration_seconds_bucket{node="fast", call="prepare", le="+Inf"}', values: 0+2x20}
  promql_expr_test:
  - expr: *firing
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="VramshareCallsFailing", node="failing"}', value: 1}
    - {labels: '{alertname="VramsharePrepareSlow", node="slow"}', value: 1}

- name: one stopped container counts, and one limit set again does not
  input_series:
  - {series: 'vramshare_watchdog_actions_total{node="stopped", action="stopped_over_ceiling"}', values: 0x17 1x2}
  - {series: 'vramshare_watchdog_actions_total{node="long-ago", action="stopped_under_pressure"}', values: 0 1x19}
  - {series: 'vramshare_watchdog_actions_total{node="contested", action="limit_reset"}', values: 0+1x20}
  - {series: 'vramshare_watchdog_actions_total{node="once", action="limit_reset"}', values: 0x17 1x2}
  promql_expr_test:
  - expr: *firing
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="VramshareContainerStopped", node="stopped"}', value: 1}
    - {labels: '{alertname="VramshareLimitsChanged", node="contested"}', value: 1}

- name: a full container, but not a server that takes nine tenths by design
  input_series:
  - {series: 'vramshare_container_used_bytes{node="full", pod="a"}', values: 99x20}
  - {series: 'vramshare_container_ceiling_bytes{node="full", pod="a"}', values: 100x20}
  - {series: 'vramshare_container_used_bytes{node="server", pod="b"}', values: 90x20}
  - {series: 'vramshare_container_ceiling_bytes{node="server", pod="b"}', values: 100x20}
  - {series: 'vramshare_container_used_bytes{node="unlimited", pod="c"}', values: 99x20}
  promql_expr_test:
  - expr: *firing
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="VramshareContainerAtCeiling", node="full"}', value: 1}
