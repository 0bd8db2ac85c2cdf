{{- /* Why a value is no amount, and the likely fix. A guess is shown only if it is an amount itself. */}}
{{- define "vramshare.cel.whyNoAmount" -}}
['%s'.format([{{ . }}])].map(text, size(text) > 64
  ? 'a quantity of ' + string(size(text)) + ' characters is too long; give an amount such as 8Gi'
  : [!{{ include "vramshare.cel.isQuantity" "text" }} ? [' is not a Kubernetes quantity; ', '',
      text.matches('^(?i) *([0-9]+[.]?[0-9]*|[.][0-9]+) *[KMGT]i?B? *$') ? text.find('[0-9.]+') + text.upperAscii().find('[KMGT]') + 'i' : '']
    : quantity(text).isLessThan(quantity('0')) ? [' is negative; ', '', '']
    : quantity(text).isGreaterThan(quantity('1Pi')) ? [' is above 1Pi; ', '', '']
    : [' is below 1Mi; '] + (
      text.matches('^[0-9.]+$') ? ['a bare number counts bytes: ', text + 'Mi']
      : text.matches('^[0-9.]+m$') ? ['m means thousandths of a byte: ', text.replace('m', 'Mi')]
      : text.matches('^[0-9]+k$') ? ['that is ' + text.replace('k', '000') + ' bytes: ', text.replace('k', '000Mi')]
      : ['', ''])
  ].map(why, strings.quote(text) + why[0] + [why[2]].map(guess,
    {{- include "vramshare.cel.mib" "guess" | nindent 4 }} > 0
      ? why[1] + 'did you mean ' + guess + '?' : 'give an amount such as 8Gi')[0])[0])[0]
{{- end }}

{{- define "vramshare.cel.showMib" -}}
({{ . }} % 1024 == 0 ? string({{ . }} / 1024) + 'Gi' : string({{ . }}) + 'Mi')
{{- end }}

{{- if .Values.admission.validate }}
{{- $classes := concat (list "gpu.vramshare.io" "mig.vramshare.io") .Values.admission.deviceClasses | toJson }}
{{- $givesNothing := "they give nothing; set limit to an amount such as 8Gi, or remove them to take a whole GPU" }}
# Refuses at `kubectl apply` what the node would refuse when the pod starts, and amounts that would mislead the scheduler.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-validate
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    # Their specs are immutable, and an older object must stay free to lose its finalizers.
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims, resourceclaimtemplates]}
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deviceclasses]}
  matchConditions:
  - name: is-ours
    expression: >-
      {{ include "vramshare.cel.hasOurConfig" . }}
      || {{ include "vramshare.cel.requests" "object" }}.exists(r,
        (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(it, it.deviceClassName in {{ $classes }}))
  - name: has-new-config
    expression: oldObject == null || dyn(object).spec.?config != dyn(oldObject).spec.?config
  variables:
  {{- include "vramshare.cel.variables" . | nindent 2 }}
  - name: ours
    expression: variables.requests.filter(r, r.spec.deviceClassName in {{ $classes }})
  - name: fields
    expression: "['apiVersion', 'kind', 'request', 'limit', 'consumers']"
  - name: configFaults
    expression: >-
      variables.parameters.transformList(i, p, [variables.amounts[i]].map(amounts,
        p.?apiVersion.orValue('') != 'vramshare.io/v1alpha1'
          ? 'apiVersion is ' + strings.quote('%s'.format([p.?apiVersion.orValue('')])) + '; it must be vramshare.io/v1alpha1'
        : p.?kind.orValue('') != 'GpuMemory'
          ? 'kind is ' + strings.quote('%s'.format([p.?kind.orValue('')])) + '; it must be GpuMemory'
        : p.exists(field, !(field in variables.fields))
          ? 'unknown field ' + strings.quote(p.filter(field, !(field in variables.fields))[0])
            + '; GpuMemory has request, limit and consumers'
        : size(p) == 2
          ? '{{ $givesNothing }}'
        : has(p.consumers) && !('%s'.format([p.consumers]).matches('^[1-9][0-9]*$') && type(p.consumers) != string && p.consumers <= 256)
          ? 'consumers is ' + (type(p.consumers) == string ? strings.quote(p.consumers) : '%s'.format([p.consumers]))
            + '; give a whole number from 1 to 256, without quotes'
        : amounts.exists(field, amounts[field] == 0)
          ? [amounts.?limit.orValue(1) == 0 ? 'limit' : 'request'].map(field, field + ': ' +
            {{- include "vramshare.cel.whyNoAmount" "p[field]" | nindent 12 }})[0]
        : size(amounts) == 2 && amounts.request > amounts.limit
          ? 'request ' + {{ include "vramshare.cel.showMib" "amounts.request" }}
            + ' is above limit ' + {{ include "vramshare.cel.showMib" "amounts.limit" }}
            + '; lower the request or raise the limit'
        : has(amounts.request) && request.resource.resource == 'deviceclasses'
          ? 'a DeviceClass cannot reserve memory; move request to the claim, or use limit'
        : '')[0]).map(fault, fault != '', 'GpuMemory parameters: ' + fault)
  - name: driverFaults
    expression: >-
      variables.devices.?config.orValue([]).map(c,
        size(variables.ours) > 0 && has(c.opaque) && c.opaque.driver != 'gpu.vramshare.io'
          && c.opaque.?parameters.?apiVersion.orValue('') == 'vramshare.io/v1alpha1',
        'GpuMemory parameters are addressed to driver ' + strings.quote(c.opaque.driver) + '; it must be gpu.vramshare.io')
  - name: winners
    expression: variables.ours.map(r, {{ include "vramshare.cel.winner" "r" }})
  - name: reservedFor
    expression: {{ include "vramshare.cel.reservedFor" . }}
  - name: requestFaults
    expression: >-
      variables.ours.transformList(i, r, [r.spec.?capacity.?requests.orValue({})].map(capacity,
        capacity.exists(name, !(name in ['memory', 'shares']))
          ? 'capacity.requests has ' + strings.quote(capacity.filter(name, !(name in ['memory', 'shares']))[0])
            + ', which no GPU publishes; the capacities are memory and shares'
        : has(capacity.shares) && !({{ include "vramshare.cel.isQuantity" "capacity.shares" }}
            ? quantity(capacity.shares).compareTo(quantity('1')) == 0 : false)
          ? 'capacity.requests.shares is ' + strings.quote(capacity.shares) + '; each allocation takes exactly 1, so leave it out'
        : !has(capacity.memory) ? (size(variables.winners[i]) == 0
            && variables.parameters[?{{ include "vramshare.cel.winnerIndex" "r" }}].?consumers.orValue(0) == 1
          ? 'its parameters have only consumers: 1, so {{ $givesNothing }}' : '')
        : [{{ include "vramshare.cel.mib" "capacity.memory" | indent 10 | trim }}].map(memory,
          memory == 0 ? 'capacity.requests.memory: ' +
            {{- include "vramshare.cel.whyNoAmount" "capacity.memory" | nindent 12 }}
          : variables.winners[i].?request.or(variables.winners[i].?limit).orValue(memory) != memory && r.name in variables.reservedFor
            ? 'capacity.requests.memory ' + {{ include "vramshare.cel.showMib" "memory" }}
              + ' was reserved for the claim that this one is a copy of; remove it, and the annotation vramshare.io/reserved-for'
          : variables.winners[i].?request.orValue(memory) != memory
            ? 'request ' + {{ include "vramshare.cel.showMib" "variables.winners[i].request" }}
              + ' disagrees with capacity.requests.memory ' + {{ include "vramshare.cel.showMib" "memory" }}
              + '; give only one of them'
          : variables.winners[i].?limit.orValue(memory) < memory
            ? 'capacity.requests.memory ' + {{ include "vramshare.cel.showMib" "memory" }}
              + ' is above limit ' + {{ include "vramshare.cel.showMib" "variables.winners[i].limit" }}
              + '; lower the request or raise the limit'
          : '')[0])[0]).transformList(i, fault, fault != '', 'request ' + strings.quote(variables.ours[i].name) + ': ' + fault)
  - name: faults
    expression: variables.configFaults + variables.driverFaults + variables.requestFaults
  validations:
  - expression: size(variables.faults) == 0
    messageExpression: variables.faults[?0].orValue('')
    # Shown when the fault is too long to quote.
    message: GpuMemory parameters hold apiVersion, kind, request, limit and consumers, with amounts such as 8Gi
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-validate
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-validate, validationActions: [Deny]}
{{- end }}
