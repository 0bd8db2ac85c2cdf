{{- $version := .Capabilities.KubeVersion.Version }}
{{- if semverCompare "<1.37.0-0" $version }}
{{- $classes := prepend .Values.admission.deviceClasses "gpu.vramshare.io" | toJson }}
# Refuses a `count` of shares that this cluster's scheduler would get wrong. One request for each GPU always works.
# It is installed whatever `admission.validate` says, since it keeps tenants from crashing the scheduler.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-count
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims, resourceclaimtemplates]}
  matchConditions:
  - name: counts-our-gpus
    expression: >-
      {{ include "vramshare.cel.requests" "object" }}.exists(r, (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([]))
        .exists(it, it.deviceClassName in {{ $classes }} && it.?count.orValue(1) > 1))
  variables:
  {{- include "vramshare.cel.variables" . | nindent 2 }}
  # A whole GPU leaves no room for a second allocation, so any count of those is safe.
  - name: counted
    expression: >-
      variables.requests.filter(r, r.spec.deviceClassName in {{ $classes }} && r.spec.?count.orValue(1) > 1
        && (r.spec.?capacity.?requests.?memory.hasValue() || size({{ include "vramshare.cel.winner" "r" }}) > 0))
  # The names that each distinctAttribute covers.
  - name: scopes
    expression: >-
      variables.devices.?constraints.orValue([]).map(c, has(c.distinctAttribute),
        has(c.requests) ? c.requests : variables.devices.requests.map(r, r.name))
  - name: wrong
    {{- if semverCompare "<1.35.0-0" $version }}
    # It takes one GPU again and again, and crashes once the count passes the node's number of GPUs.
    expression: variables.counted
    {{- else }}
    # A distinctAttribute remembers only the last GPU of each request.
    {{- if semverCompare "<1.36.0-0" $version }}
    # Nothing else keeps this version from taking one GPU twice.
    {{- end }}
    expression: >-
      variables.counted.filter(r, [variables.scopes.filter(names, r.name in names || r.parent in names)].exists(own,
        own.exists(names, names.exists(name, name.split('/')[0] != r.parent))
        {{- if semverCompare "<1.36.0-0" $version }} || size(own) == 0 || r.spec.count > 2{{ end }}))
    {{- end }}
  validations:
  - expression: size(variables.wrong) == 0
    messageExpression: >-
      'request ' + strings.quote(variables.wrong[0].name) + ': the scheduler of Kubernetes {{ (semver $version).Major }}.{{ (semver $version).Minor }} mishandles this count of shares;'
      + ' write one request for each GPU, as `kubectl vram template --count ' + string(variables.wrong[0].spec.count) + '` does'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-count
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-count, validationActions: [Deny]}
{{- end }}
