{{/* The value `controller`. `helm upgrade --reuse-values` from release 0.1.0 leaves it out. */}}
{{- define "vramshare.controller" -}}
{{ mergeOverwrite (dict "enabled" true "replicas" 1) (deepCopy (.Values.controller | default dict)) | toJson }}
{{- end }}

{{/* Not empty if the controller is installed. */}}
{{- define "vramshare.hasController" -}}
{{ if (include "vramshare.controller" . | fromJson).enabled }}true{{ end }}
{{- end }}

{{/* Its pods have a name of their own, since `vramshare` selects the daemons. */}}
{{- define "vramshare.controllerLabels" -}}
{{ set (include "vramshare.labels" . | fromYaml) "app.kubernetes.io/name" "vramshare-controller" | toJson }}
{{- end }}

{{/* Whether the user may do this in the request's namespace. Takes a list: group, resource, subresource and verb. */}}
{{- define "vramshare.cel.may" -}}
authorizer.group('{{ index . 0 }}').resource('{{ index . 1 }}').subresource('{{ index . 2 }}').namespace(request.namespace).check('{{ index . 3 }}').allowed()
{{- end }}

{{/* The keys of ours in a ResourceQuota. api/src/quota.rs has the same. */}}
{{- define "vramshare.cel.quotaKeys" -}}
['vramshare.io/memory', 'limits.vramshare.io/memory'{{ if .Values.hami }}, 'limits.nvidia.com/gpumem'{{ end }}]
{{- end }}

{{/* Whether the scheduler could make a claim of ours for a pod. src/controller/decide/pod.rs has these names. */}}
{{- define "vramshare.cel.asksExtended" -}}
{{ include "vramshare.cel.containers" "dyn(object)" }}.exists(c, c.?resources.?requests.optMap(it,
{{- if .Values.extendedResource }} it[?'nvidia.com/gpu'].orValue('0') != '0' ||{{ end -}}
{{ "" }} 'deviceclass.resource.kubernetes.io/gpu.vramshare.io' in it || 'deviceclass.resource.kubernetes.io/mig.vramshare.io' in it).orValue(false))
{{- end }}
