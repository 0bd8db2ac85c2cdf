{{/* The driver's name is fixed, so a cluster has one release, and its objects have fixed names too. */}}
{{- define "vramshare.labels" -}}
app.kubernetes.io/name: vramshare
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "vramshare.image" -}}
{{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}
