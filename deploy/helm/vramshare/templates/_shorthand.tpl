{{/* CEL that reads a share from a pod's limits and annotations. api/src/shorthand.rs reads the names that it gives. */}}

{{/* A pod, or a workload's template for pods. */}}
{{- define "vramshare.cel.pod" -}}
dyn({{ . }}).spec.?template.or(dyn({{ . }}).spec.?jobTemplate.spec.template).orValue(dyn({{ . }}))
{{- end }}

{{- define "vramshare.cel.containers" -}}
({{ . }}.spec.containers + {{ . }}.spec.?initContainers.orValue([]))
{{- end }}

{{- define "vramshare.cel.isConverted" -}}
{{ . }}.spec.?resourceClaims.orValue([]).exists(entry, entry.?resourceClaimTemplateName.orValue('').startsWith('vramshare.gpus-'))
{{- end }}

{{/* Every pod of the cluster pays for this test, and for no more. Takes a list: the pod, and the chart. */}}
{{- define "vramshare.cel.mayAsk" -}}
{{- $pod := index . 0 -}}
{{ $pod }}.?metadata.?annotations.orValue({}).exists(name, name.startsWith('vramshare.io/'))
|| {{ include "vramshare.cel.containers" $pod }}.exists(c, c.?resources.?limits.orValue({}).exists(name,
  name.contains('vramshare'){{ if (index . 1).Values.hami }} || name.startsWith('nvidia.com/'){{ end }}))
{{- end }}

{{/* A whole number from a quantity's text, or -1. */}}
{{- define "vramshare.cel.count" -}}
({{ include "vramshare.cel.isQuantity" . }} && quantity({{ . }}).isInteger() ? quantity({{ . }}).asInteger() : -1)
{{- end }}

{{/* The variable `asks`, with an entry for each container to convert, and `faults`, which forbid converting. */}}
{{- define "vramshare.cel.shorthand" -}}
{{- $hami := .Values.hami }}
- name: pod
  expression: {{ include "vramshare.cel.pod" "object" }}
- name: annotations
  expression: variables.pod.?metadata.?annotations.orValue({})
- name: amounts
  expression: "['vramshare.io/memory', 'vramshare.io/memory-request']"
- name: defaults
  expression: variables.annotations.transformMap(name, text, name in variables.amounts, text)
{{- /* What a container's limits may hold, and conversion removes. */}}
- name: names
  expression: >-
    variables.amounts + ['nvidia.com/gpu']
    {{- if $hami }} + ['nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores', 'nvidia.com/priority']{{ end }}
{{- /* HAMi's choice of GPUs, as words of a template's name. */}}
- name: choices
  expression: >-
    {{- if $hami }}
    {{- range $choice := list "use-gputype is type" "nouse-gputype not type" "use-gpuuuid is uuid" "nouse-gpuuuid not uuid" }}
    {{- $part := splitList " " $choice }}
    variables.annotations[?'nvidia.com/{{ first $part }}'].orValue('').split(',').map(text, text.trim() != '',
      '.{{ index $part 1 }}-' + text.trim().lowerAscii().replace(' ', '-').replace('_', '-') + '-{{ last $part }}') +
    {{- end }}
    {{- end }}
    []
- name: containers
  expression: >-
    {{ include "vramshare.cel.containers" "variables.pod" }}.transformList(i, c, [size(variables.pod.spec.containers)].map(apps, {
      'name': dyn(c.name),
      'path': dyn(i < apps ? '/spec/containers/' + string(i) : '/spec/initContainers/' + string(i - apps)),
      'endsFirst': dyn(i >= apps && !has(c.restartPolicy)),
      'limits': dyn(c.?resources.?limits.orValue({})),
      'requests': dyn(c.?resources.?requests.orValue({})),
      'claims': dyn(c.?resources.?claims.orValue([])),
      'hasGpu': dyn(c.?resources.?limits[?'nvidia.com/gpu'].orValue('0') != '0')})[0])
{{- /* The containers to which the annotations apply. */}}
- name: annotated
  expression: >-
    size(variables.defaults) == 0 ? []
    : variables.containers.exists(c, c.hasGpu) ? variables.containers.map(c, c.hasGpu, c.name) : [variables.containers[0].name]
{{- /* A manifest that is applied again brings back what conversion removed, and may take away what it added. */}}
- name: askers
  expression: >-
    variables.containers.filter(c,
      (c.limits.exists(name, name in variables.names && name != 'nvidia.com/gpu')
        || c.hasGpu && (c.name in variables.annotated || size(variables.choices) > 0)
        || c.name in variables.annotated && (request.operation == 'UPDATE' && request.kind.kind == 'Pod'
          ? !c.claims.exists(claim, claim.name.startsWith('vramshare-')) : !{{ include "vramshare.cel.isConverted" "variables.pod" }}))
      && (request.operation != 'UPDATE' || request.kind.kind != 'Pod' || {{ include "vramshare.cel.containers" "dyn(oldObject)" }}.exists(old,
        old.name == c.name && old.?resources.?claims.orValue([]).exists(claim, claim.name.startsWith('vramshare-')))))
- name: given
  expression: >-
    variables.askers.map(c, variables.names.transformMapEntry(i, name,
      name in c.limits || c.name in variables.annotated && name in variables.defaults,
      {name: string(name in c.limits ? c.limits[name] : variables.defaults[name])}))
{{- /* Amounts are in MiB. One that cannot be read is 0, and such a count is -1. */}}
- name: numbers
  expression: >-
    variables.given.map(given, given.transformMap(name, given, name in variables.amounts
      ? {{ include "vramshare.cel.mib" "given" | indent 8 | trim }}
      : {{ include "vramshare.cel.count" "given" }}))
- name: asks
  expression: >-
    variables.askers.transformList(i, c, [variables.numbers[i]].map(n, {'container': dyn(c), 'template': dyn(
      'vramshare.gpus-' + string(n[?'nvidia.com/gpu'].orValue(1))
      + [n[?'vramshare.io/memory'].or(n[?'nvidia.com/gpumem']).orValue(0)].map(mib, mib > 0, '.limit-' + string(mib) + 'mi').join()
      + [n[?'vramshare.io/memory-request'].orValue(0)].map(mib, mib > 0, '.request-' + string(mib) + 'mi').join()
      + variables.choices.map(word, string(word)).join())})[0])
- name: strangeNames
  expression: >-
    variables.annotations.filter(name, name.startsWith('vramshare.io/') && !(name in variables.amounts))
    + variables.containers.map(c, c.limits.filter(name, name.contains('vramshare') && !(name in variables.amounts)
      && !name.startsWith('deviceclass.resource.kubernetes.io/'))).map(names, size(names) > 0, names[0])
- name: nameFaults
  expression: >-
    variables.strangeNames.map(name, name == 'vramshare.io/compute'
      ? name + ': compute is not shared out yet, so nothing would hold the pod to it; remove it'
      : 'unknown name ' + strings.quote(name) + '; did you mean vramshare.io/memory' + (name.matches('(?i)req|min|reserv') ? '-request?' : '?'))
- name: containerFaults
  expression: >-
    variables.askers.transformList(i, c, [variables.given[i]].map(given, [variables.numbers[i]].map(n,
      variables.amounts.exists(name, n[?name].orValue(1) == 0)
        ? [variables.amounts.filter(name, n[?name].orValue(1) == 0)[0]].map(name, name + ': ' +
          {{- include "vramshare.cel.whyNoAmount" "given[name]" | nindent 10 }})[0]
      : c.requests.exists(name, name in variables.names && c.requests[name] != c.limits[?name].orValue(''))
        ? 'its GPU resources differ between requests and limits; to reserve less, add vramshare.io/memory-request to limits'
      : n[?'nvidia.com/gpu'].orValue(1) < 1 || n[?'nvidia.com/gpu'].orValue(1) > 32
        ? 'nvidia.com/gpu is ' + given['nvidia.com/gpu'] + '; beside an amount of GPU memory give 1 to 32, or leave it out'
      {{- if $hami }}
      : 'nvidia.com/priority' in n ? 'nvidia.com/priority has no equivalent, since compute is not shared out; remove it'
      : n[?'nvidia.com/gpumem'].orValue(0) < 0 || n[?'nvidia.com/gpumem'].orValue(0) >= 1048576
        ? 'nvidia.com/gpumem is ' + given['nvidia.com/gpumem'] + '; it counts MiB, so give a whole number with no unit, such as 8192'
      : 'nvidia.com/gpumem' in n && 'vramshare.io/memory' in n ? 'it has both nvidia.com/gpumem and vramshare.io/memory; keep one'
      : !(n[?'nvidia.com/gpumem-percentage'].orValue(0) in [0, 100])
        ? 'nvidia.com/gpumem-percentage has no equivalent below 100; give the amount in MiB as nvidia.com/gpumem'
      : !(n[?'nvidia.com/gpucores'].orValue(0) in [0, 100])
        ? 'nvidia.com/gpucores is ' + given['nvidia.com/gpucores'] + ', but compute is not shared out yet; remove it, or give 0 for no limit'
      : n[?'nvidia.com/gpucores'].orValue(0) == 100 && (variables.amounts + ['nvidia.com/gpumem']).exists(name, n[?name].orValue(0) > 0)
        ? 'nvidia.com/gpucores is 100, which takes a whole GPU; remove either that or the amount of memory'
      {{- end }}
      : [n[?'vramshare.io/memory'].or(n[?'nvidia.com/gpumem']).orValue(0)].map(limit,
        limit > 0 && n[?'vramshare.io/memory-request'].orValue(0) > limit
        ? 'request ' + {{ include "vramshare.cel.showMib" "n['vramshare.io/memory-request']" }}
          + ' is above limit ' + {{ include "vramshare.cel.showMib" "limit" }} + '; lower the request or raise the limit'
        : '')[0])[0])[0]).transformList(i, fault, fault != '', 'container ' + strings.quote(variables.askers[i].name) + ': ' + fault)
- name: podFaults
  expression: >-
    size(variables.asks) == 0 || request.operation == 'UPDATE' && request.kind.kind == 'Pod' ? [] : [
      variables.pod.spec.?nodeName.orValue('') != ''
        ? 'nodeName skips the scheduler, which is what finds a share its GPU; use a nodeSelector on kubernetes.io/hostname'
      {{- if $hami }}
      : variables.pod.spec.?schedulerName.orValue('') == 'hami-scheduler' ? 'schedulerName is hami-scheduler; remove it'
      : variables.choices.exists(word, !word.matches('^[.][-a-z0-9]+$'))
        ? 'a GPU type or UUID in nvidia.com/use-* or nouse-* may hold only letters, digits, spaces, - and _'
      : variables.asks.exists(ask, size(ask.template) > 253)
        ? 'nvidia.com/use-* and nouse-* can list about four UUIDs or a dozen types; for more, use a claim with a selector'
      : variables.annotations[?'nvidia.com/numa-bind'].orValue('') in ['1', 't', 'T', 'true', 'True', 'TRUE']
        ? 'nvidia.com/numa-bind has no equivalent here; use a claim with matchAttribute: resource.kubernetes.io/numaNode'
      : !variables.annotations[?'nvidia.com/vgpu-mode'].orValue('hami-core').contains('hami-core')
        ? 'nvidia.com/vgpu-mode has no equivalent here; for MIG, use a claim of the class mig.vramshare.io'
      {{- range list "gpu-scheduler-policy" "node-scheduler-policy" "device-scoring-weights" }}
      : 'hami.io/{{ . }}' in variables.annotations ? 'hami.io/{{ . }} has no equivalent, since the stock scheduler places the pod; remove it'
      {{- end }}
      {{- end }}
      : ''].filter(fault, fault != '')
- name: faults
  expression: variables.nameFaults + variables.containerFaults + variables.podFaults
{{- end }}
