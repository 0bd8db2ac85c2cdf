{{- /*
GKE creates pods of the system's priority classes only in namespaces that have a quota for them. Every cluster gets one,
since it harms none, and a chart that is rendered elsewhere cannot tell GKE from the rest.
*/}}
{{- if hasPrefix "system-" .Values.priorityClassName }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: vramshare
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- end }}
