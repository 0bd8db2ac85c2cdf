{{- $spec := deepCopy .Values.policy }}
{{- /* `--set` reads 1.5 as text. */}}
{{- with $spec.maxLimitRatio }}{{ $_ := set $spec "maxLimitRatio" (float64 .) }}{{ end }}
{{- /*
The kill switch writes `enforcement`. If the manifest held another value there, each later upgrade and rollback would
conflict with it. So the chart writes only Off there, and the choice of a mechanism in a field of its own.
*/}}
{{- $enforcement := toString $spec.enforcement }}
{{- $_ := unset $spec "enforcement" }}
{{- if has $enforcement (list "Off" "false") }}{{ $_ := set $spec "enforcement" "Off" }}{{ end }}
{{- if has $enforcement (list "Cgroup" "Interposer") }}{{ $_ := set $spec "mechanism" $enforcement }}{{ end }}
apiVersion: vramshare.io/v1alpha1
kind: GpuSharingPolicy
metadata:
  name: default
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {{ toJson $spec }}
