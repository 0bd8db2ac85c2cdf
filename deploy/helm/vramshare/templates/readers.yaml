# Bind this to whatever scrapes the daemons.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-metrics-reader
  labels: {{- include "vramshare.labels" . | nindent 4 }}
rules:
- {nonResourceURLs: [/metrics], verbs: [get]}
---
# Bind this to those who may see every pod's use with `kubectl vram top`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vramshare-usage-reader
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vramshare.labels" . | nindent 4 }}
rules:
- {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
