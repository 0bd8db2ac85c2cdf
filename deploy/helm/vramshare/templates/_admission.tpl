{{/*
CEL that the claim policies share. CEL has no functions of one's own, so templates stand in for them, and no `let`, for
which `[value].map(name, ...)[0]` stands. api/src/claim.rs is the same logic in Rust.
*/}}

{{/* The part of a claim, a template or a DeviceClass that holds `requests` and `config`. */}}
{{- define "vramshare.cel.devices" -}}
dyn({{ . }}).spec.?devices.or(dyn({{ . }}).spec.?spec.?devices).orValue(dyn({{ . }}).spec)
{{- end }}

{{/* A claim without requests has null there. */}}
{{- define "vramshare.cel.requests" -}}
optional.ofNonZeroValue({{ include "vramshare.cel.devices" . }}.?requests.orValue([])).orValue([])
{{- end }}

{{- define "vramshare.cel.hasOurConfig" -}}
{{ include "vramshare.cel.devices" "object" }}.?config.orValue([]).exists(c, c.?opaque.?driver.orValue('') == 'gpu.vramshare.io')
{{- end }}

{{/* Whether a text is safe to hand to quantity(), whose time grows with its length and with its exponent's value. */}}
{{- define "vramshare.cel.isQuantity" -}}
(size({{ . }}) <= 64 && {{ . }}.matches('^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?0*[0-9]{1,2})?$'))
{{- end }}

{{/* Any JSON value in MiB, rounded up, or 0 if it is no amount from 1Mi to 1Pi. The float only finds the nearest MiB. */}}
{{- define "vramshare.cel.mib" -}}
['%s'.format([{{ . }}])].map(text, !{{ include "vramshare.cel.isQuantity" "text" }} ? 0 : [quantity(text)].map(q,
  q.isLessThan(quantity('1Mi')) || q.isGreaterThan(quantity('1Pi')) ? 0
  : [int(q.asApproximateFloat() / 1048576.0 + 0.5)].map(near,
    q.isGreaterThan(quantity(string(near) + 'Mi')) ? near + 1 : near)[0])[0])[0]
{{- end }}

{{/* The variables `configs`, `parameters` and `amounts`, with an entry for each config of ours, and `requests`. */}}
{{- define "vramshare.cel.variables" -}}
- name: devices
  expression: {{ include "vramshare.cel.devices" "object" }}
- name: configs
  expression: variables.devices.?config.orValue([]).filter(c, c.?opaque.?driver.orValue('') == 'gpu.vramshare.io')
- name: parameters
  expression: >-
    variables.configs.map(c, type(c.opaque.?parameters.orValue(null)) == map ? c.opaque.parameters : {})
- name: amounts
  expression: >-
    variables.parameters.map(p, ['request', 'limit'].transformMapEntry(i, field, field in p, {field:
      {{- include "vramshare.cel.mib" "p[field]" | nindent 6 }}}))
- name: alternatives
  expression: >-
    {{ include "vramshare.cel.requests" "object" }}.transformList(i, r, has(r.exactly)
      ? [{'name': r.name, 'parent': r.name, 'spec': r.exactly, 'i': dyn(i)}]
      : r.?firstAvailable.orValue([]).transformList(j, sub,
        {'name': dyn(r.name + '/' + sub.name), 'parent': r.name, 'spec': dyn(sub), 'i': dyn(i), 'j': dyn(j)}))
{{- /* Kubernetes 1.34 has no flatten(), but a request has at most 8 alternatives. */}}
- name: requests
  expression: >-
    {{- range $j := until 8 }}
    {{ if $j }}+ {{ end }}variables.alternatives.map(all, size(all) > {{ $j }}, all[{{ $j }}])
    {{- end }}
{{- end }}

{{/* The index of the last config that applies to a request, or -1. */}}
{{- define "vramshare.cel.winnerIndex" -}}
variables.configs.map(c, !has(c.requests) || {{ . }}.name in c.requests || {{ . }}.parent in c.requests).lastIndexOf(true)
{{- end }}

{{/* That config's amounts. */}}
{{- define "vramshare.cel.winner" -}}
variables.amounts[?{{ include "vramshare.cel.winnerIndex" . }}].orValue({})
{{- end }}

{{/* The names of the requests whose capacity.requests.memory was added by admission. */}}
{{- define "vramshare.cel.reservedFor" -}}
object.metadata.?annotations[?'vramshare.io/reserved-for'].optMap(names, string(names).split(',')).orValue([])
{{- end }}

{{/* The newest version in which the cluster serves MutatingAdmissionPolicy, if any. */}}
{{- define "vramshare.mutatingVersion" -}}
{{- $apiVersion := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
{{- if $.Capabilities.APIVersions.Has (print . "/MutatingAdmissionPolicy") }}{{ $apiVersion = . }}{{ end }}
{{- end }}
{{- /* With no cluster at hand, the version is all that tells. */}}
{{- if semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version }}{{ $apiVersion = "admissionregistration.k8s.io/v1" }}{{ end }}
{{- $apiVersion }}
{{- end }}
