{{- $labels := merge (deepCopy .Values.monitoring.labels) (include "vramshare.labels" . | fromYaml) }}
{{- $hasController := eq (include "vramshare.hasController" .) "true" }}
{{- if .Values.monitoring.podMonitor }}
{{- range $name := $hasController | ternary (list "vramshare" "vramshare-controller") (list "vramshare") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  podMetricsEndpoints:
  - port: metrics
    scheme: https
    # Each pod signs its own certificate.
    tlsConfig: {insecureSkipVerify: true}
    authorization:
      credentials: {name: vramshare-metrics-token, key: token}
    # A container's series name its namespace, pod and container, which the daemon's own must not replace.
    honorLabels: true
    relabelings:
    - {action: replace, targetLabel: job, replacement: {{ $name }}}
    - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
---
# A PodMonitor cannot send Prometheus's own token, so it has an account that may read metrics and nothing else.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vramshare-metrics
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vramshare.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: vramshare-metrics-token
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vramshare.labels" . | nindent 4 }}
  annotations: {kubernetes.io/service-account.name: vramshare-metrics}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vramshare-metrics
  labels: {{- include "vramshare.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vramshare-metrics-reader}
subjects:
- {kind: ServiceAccount, name: vramshare-metrics, namespace: {{ .Release.Namespace }}}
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
{{- if $hasController }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: vramshare-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/controller-alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
