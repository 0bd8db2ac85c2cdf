# Cases for `promtool test rules`.
rule_files: [../../../../deploy/helm/vramshare/monitoring/controller-alerts.yaml]
tests:
- name: one leader is enough, and a single error or a short wait is no alert
  input_series:
  - {series: 'vramshare_controller_leading{pod="leader"}', values: 1x70}
  - {series: 'vramshare_controller_leading{pod="standby"}', values: 0x70}
  - {series: 'vramshare_controller_errors_total{pod="leader"}', values: 0x67 1x2}
  - {series: 'vramshare_quota_waiting_pods{namespace="brief"}', values: 0x40 2x29}
  - {series: 'vramshare_quota_waiting_pods{namespace="full"}', values: 2x70}
  promql_expr_test:
  - expr: &firing 'count by (alertname, namespace) (ALERTS{alertstate="firing"})'
    eval_time: 70m
    exp_samples:
    - {labels: '{alertname="VramshareQuotaFull", namespace="full"}', value: 1}

- name: a controller that has gone, and one that keeps failing
  input_series:
  - {series: 'vramshare_controller_leading{pod="leader"}', values: 1x5 stale}
  - {series: 'vramshare_controller_errors_total{pod="other"}', values: 0+1x20}
  promql_expr_test:
  - expr: *firing
    eval_time: 20m
    exp_samples:
    - {labels: '{alertname="VramshareControllerDown"}', value: 1}
    - {labels: '{alertname="VramshareControllerFailing"}', value: 1}
