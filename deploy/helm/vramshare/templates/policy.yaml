{{- $spec := deepCopy .Values.policy }}
{{- /* `--set` reads 1.5 as text. */}}
{{- with $spec.maxLimitRatio }}{{ $_ := set $spec "maxLimitRatio" (float64 .) }}{{ end }}
apiVersion: vramshare.io/v1alpha1
kind: GpuSharingPolicy
metadata:
  name: default
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {{ toJson $spec }}
