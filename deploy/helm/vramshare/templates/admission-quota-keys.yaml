# Refuses a quota that would look as if it bounded GPU memory, and bound nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-quota-keys
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourcequotas]}
  matchConditions:
  - name: has-a-new-spec
    expression: oldObject == null || dyn(object).?spec != dyn(oldObject).?spec
  variables:
  - name: hard
    expression: dyn(object).?spec.?hard.orValue({})
  # Kubernetes itself counts objects, and the devices of a class.
  - name: keys
    expression: >-
      variables.hard.filter(key, key.matches('vramshare[^/]*/{{ if .Values.hami }}|nvidia[.]com/gpu(mem|cores){{ end }}')
        && !key.startsWith('count/') && !key.contains('deviceclass.resource.k') && !key.contains('.storageclass.storage.k8s.io/'))
  - name: faults
    expression: >-
      variables.keys.map(key, [string(variables.hard[key])].map(amount,
        key.matches('compute|gpucores') ? key + ': compute is not shared out yet, so nothing would be counted; remove it'
        : !(key in {{ include "vramshare.cel.quotaKeys" . }})
          ? key + ' would never be counted; use ' + (key.contains('nvidia.com/') ? 'limits.nvidia.com/gpumem'
            : 'vramshare.io/memory for reserved memory, or limits.vramshare.io/memory for limits')
        {{- if not (include "vramshare.hasController" .) }}
        : true ? key + " would never be counted, since the chart's value controller.enabled is false"
        {{- end }}
        : has(object.spec.scopes) || has(object.spec.scopeSelector)
          ? key + ' counts all claims of the namespace; put it in a ResourceQuota without scopes'
        : key == 'limits.nvidia.com/gpumem' ? (amount.matches('^[0-9]+[kM]?$|^[0-9]+Ki$') ? ''
          : key + ' is ' + amount + '; it counts MiB, so give a whole number with no unit, such as 81920')
        : amount != '0' && {{ include "vramshare.cel.mib" "amount" | indent 10 | trim }} == 0
          ? key + ': ' + {{ include "vramshare.cel.whyNoAmount" "amount" | indent 10 | trim }}
        : '')[0]).filter(fault, fault != '')
  validations:
  - expression: size(variables.faults) == 0
    messageExpression: string(variables.faults[0])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-quota-keys
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-quota-keys, validationActions: [Deny]}
