{{- if .Values.admission.validate }}
# A capacity below the limit is a sound way to borrow. It is also what a copy becomes when its limit is raised and the
# original came from release 0.1.0, which stored a capacity in templates. Only the author can tell the two apart.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-warn
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaimtemplates]}
  matchConditions:
  - name: has-our-config
    expression: {{ include "vramshare.cel.hasOurConfig" . }}
  variables:
  {{- include "vramshare.cel.variables" . | nindent 2 }}
  - name: borrowers
    expression: >-
      variables.requests.filter(r, r.spec.deviceClassName in {{ prepend .Values.admission.deviceClasses "gpu.vramshare.io" | toJson }}
        && r.spec.?capacity.?requests.?memory.hasValue()
        && [{{ include "vramshare.cel.winner" "r" }}].exists(amounts, !has(amounts.request) && amounts.?limit.orValue(0) >
          {{- include "vramshare.cel.mib" "r.spec.capacity.requests.memory" | nindent 10 }}))
  validations:
  - expression: size(variables.borrowers) == 0
    messageExpression: >-
      'request ' + strings.quote(variables.borrowers[0].name) + ' reserves only ' + string(variables.borrowers[0].spec.capacity.requests.memory)
      + ' and borrows the rest of its limit; remove capacity.requests.memory to reserve all of it, or add request to say that this is meant'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-warn
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-warn, validationActions: [Warn]}
{{- end }}
