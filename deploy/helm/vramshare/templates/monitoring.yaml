{{- $labels := merge (deepCopy .Values.monitoring.labels) (include "vramshare.labels" . | fromYaml) }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vramshare
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vramshare}
  podMetricsEndpoints:
  - port: http
    # A container's series name its namespace, pod and container, which the daemon's own must not replace.
    honorLabels: true
    relabelings:
    - {action: replace, targetLabel: job, replacement: vramshare}
    - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: vramshare-dashboard
  namespace: {{ .Release.Namespace }}
  # Grafana's sidecar loads the dashboards of ConfigMaps with this label.
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  vramshare.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: vramshare
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
