{{/* The driver's name is fixed, so a cluster has one release, and its objects have fixed names too. */}}
{{- define "vramshare.labels" -}}
app.kubernetes.io/name: vramshare
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "vramshare.image" -}}
{{ .Values.image.repository }}:{{ include "vramshare.text" (.Values.image.tag | default .Chart.AppVersion) }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* A scalar as it was typed. Helm reads a file's numbers as floats, and would print 20270104 as 2.0270104e+07. */}}
{{- define "vramshare.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* A map whose values are all text, as labels and annotations must be. */}}
{{- define "vramshare.texts" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}{{ $_ := set $texts $key (include "vramshare.text" $value) }}{{ end }}
{{- toJson $texts }}
{{- end }}

{{/* The value `affinity`, with each of its required terms narrowed to the nodes that have one of `gpuNodeLabels`. */}}
{{- define "vramshare.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := list }}
{{- range $term := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) }}
{{- range $.Values.gpuNodeLabels }}
{{- $hasLabel := list (dict "key" . "operator" "Exists") (dict "key" . "operator" "NotIn" "values" (list "false")) }}
{{- $terms = append $terms (set (deepCopy $term) "matchExpressions" (concat $hasLabel ($term.matchExpressions | default list))) }}
{{- end }}
{{- end }}
{{- with $terms }}
{{- $affinity = mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" .))) }}
{{- end }}
{{- toJson $affinity }}
{{- end }}
