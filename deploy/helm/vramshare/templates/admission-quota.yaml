{{- if include "vramshare.hasController" . }}
{{- $apiVersion := include "vramshare.mutatingVersion" . }}
{{- $hasBudget := printf "%s.exists(key, key in dyn(params).?spec.?hard.orValue({}))" (include "vramshare.cel.quotaKeys" .) }}
{{- $eachQuota := "{selector: {}, parameterNotFoundAction: Allow}" }}
{{- /* The controller has this right, and so has whoever administers the cluster. A namespace's admin does not. */}}
{{- $keepsQuotas := include "vramshare.cel.may" (list "" "resourcequotas" "status" "patch") }}
{{- $allocates := include "vramshare.cel.may" (list "resource.k8s.io" "resourceclaims" "status" "update") }}
{{- $grant := "controller.vramshare.io/grant" }}
{{- $extended := "resource.kubernetes.io/extended-resource-claim" }}
{{- $gate := "{'name': 'vramshare.io/quota'}" }}
{{- $needsGate := printf "%s && !has(object.spec.nodeName) && !(%s in dyn(object).spec.?schedulingGates.orValue([]))" $hasBudget $gate }}
{{- $getsClaims := printf "has(object.spec.resourceClaims) || %s" (include "vramshare.cel.asksExtended" .) }}
{{- if $apiVersion }}
# Keeps the scheduler from trying a pod until the controller has found room for it.
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicy
metadata:
  name: vramshare-gate
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  # Quotas are looked up before any condition is, so with Fail a failure there would refuse every pod.
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  # A pod with a node cannot have a gate, and is never allocated anything.
  # Policies run in any order, and only one that has matched is run again, so it must match what is yet to be converted.
  - name: could-get-a-gpu-under-a-quota
    expression: >-
      {{ $needsGate }}
      && ({{ $getsClaims }}
        || {{ include "vramshare.cel.mayAsk" (list "dyn(object)" .) | indent 8 | trim }})
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        {{ $getsClaims }}
        ? [JSONPatch{op: 'add', path: '/spec/schedulingGates', value: dyn(object).spec.?schedulingGates.orValue([]) + [{{ $gate }}]}] : []
---
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: vramshare-gate
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-gate, paramRef: {{ $eachQuota }}}
{{- end }}
---
# A pod with an extended resource is held to the quota by its gate alone, so it must have one.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-gated
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  # As in vramshare-gate. No pod that the API server can store is large enough to make the condition fail.
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
  - name: lacks-its-gate
    expression: >-
      {{ $needsGate }}
      && {{ include "vramshare.cel.asksExtended" . }}
  validations:
  - expression: "false"
    message: under a quota this pod needs the scheduling gate vramshare.io/quota, which the cluster did not add; add it, or use a claim
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-gated
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-gated, validationActions: [Deny], paramRef: {{ $eachQuota }}}
---
# The quota itself: whatever becomes of its pod, a claim gets our devices only within the controller's grant.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-quota
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ResourceQuota}
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims, resourceclaims/status]}
  matchConditions:
  - name: is-under-a-quota
    expression: {{ quote $hasBudget }}
  variables:
  - name: results
    expression: >-
      dyn(object).?status.?allocation.?devices.?results.orValue([]).filter(r, r.driver == 'gpu.vramshare.io' && !r.?adminAccess.orValue(false))
  - name: isAllocation
    expression: size(variables.results) > 0 && !dyn(oldObject).?status.?allocation.hasValue()
  - name: grant
    expression: dyn(oldObject).metadata.?annotations[?'{{ $grant }}'].orValue('').split(',')
  - name: isGranted
    expression: >-
      variables.grant[?2].orValue('') == dyn(object).metadata.uid && variables.results.all(r, r.request in variables.grant)
      && quantity(variables.grant[0]).asApproximateFloat()
        >= ([0.0] + variables.results.map(r, quantity(r.?consumedCapacity.?memory.orValue('0')).asApproximateFloat())).sum()
  # The scheduler makes and allocates such a claim in one step, so the gate of its pod stands in for a grant.
  - name: isForGatedPod
    expression: >-
      '{{ $extended }}' in dyn(object).metadata.?annotations.orValue({})
      && dyn(object).status.?reservedFor.orValue([]).map(pod, pod.uid) == [dyn(object).metadata.?ownerReferences[?0].?uid.orValue('')]
      && variables.results.all(r, dyn(object).spec.devices.requests.exists(it,
        it.name == r.request && it.?exactly.?deviceClassName.orValue('') in ['gpu.vramshare.io', 'mig.vramshare.io']))
  validations:
  - expression: "!variables.isAllocation || variables.isGranted || variables.isForGatedPod"
    messageExpression: >-
      'ResourceQuota ' + string(dyn(params).metadata.name) + ' has not granted this claim its GPU memory; run kubectl vram explain on its pod'
  # Without its finalizer a claim can be deleted, and stop counting, while its pod runs on.
  - expression: >-
      size(variables.results) == 0
      || 'resource.kubernetes.io/delete-protection' in dyn(object).metadata.?finalizers.orValue([])
      || !('resource.kubernetes.io/delete-protection' in dyn(oldObject).metadata.?finalizers.orValue([]))
      || {{ $allocates }}
    message: a claim under a quota keeps its finalizer while it holds a GPU; delete its pods instead
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-quota
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-quota, validationActions: [Deny], paramRef: {{ $eachQuota }}}
---
# Keeps tenants from forging what vramshare-quota trusts. It holds everywhere, since a quota may come later.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-quota-claims
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourceclaims]}
  matchConditions:
  - name: is-marked
    expression: "['{{ $grant }}', '{{ $extended }}'].exists(name, name in dyn(object).metadata.?annotations.orValue({}))"
  variables:
  - name: versions
    expression: "[dyn(object), dyn(oldObject)].map(it, it == null ? dyn({}) : it.metadata)"
  - name: grants
    expression: variables.versions.map(it, it.?annotations[?'{{ $grant }}'].orValue(''))
  - name: extendedFor
    expression: "variables.versions.map(it, '{{ $extended }}' in it.?annotations.orValue({}) ? it.?ownerReferences[?0].?uid.orValue('') : '')"
  validations:
  # A grant names its claim's UID, which nobody knows before the claim is created.
  - expression: oldObject == null || variables.grants[0] == '' || variables.grants[0] == variables.grants[1] || {{ $keepsQuotas }}
    message: only the vramshare controller may set {{ $grant }}
  # The controller manager copies a template's annotations, and adds pod-claim-name.
  - expression: >-
      variables.extendedFor[0] == '' || variables.extendedFor[0] == variables.extendedFor[1]
      || !('resource.kubernetes.io/pod-claim-name' in dyn(object).metadata.annotations) && {{ $allocates }}
    message: only the scheduler may set {{ $extended }} on a pod's claim
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-quota-claims
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-quota-claims, validationActions: [Deny]}
---
# Keeps tenants from lifting the gate, and the controller from using its right to patch pods for anything else.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-quota-pods
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  variables:
  - name: new
    expression: dyn(object)
  - name: old
    expression: dyn(oldObject)
  - name: isGated
    expression: "[variables.old, variables.new].map(pod, pod.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'vramshare.io/quota'))"
  validations:
  - expression: variables.isGated != [true, false] || {{ $keepsQuotas }}
    message: the gate vramshare.io/quota goes when the namespace's quota has room; run kubectl vram explain on the pod
  - expression: >-
      request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:vramshare-controller'
      || !has(variables.old.spec.nodeName) && variables.new.metadata.?finalizers == variables.old.metadata.?finalizers
        && variables.new.metadata.?ownerReferences == variables.old.metadata.?ownerReferences
        && size(variables.old.spec.?schedulingGates.orValue([])) - size(variables.new.spec.?schedulingGates.orValue([]))
          == (variables.isGated == [true, false] ? 1 : 0)
        && variables.new.spec.all(field, field == 'schedulingGates' || variables.new.spec[?field] == variables.old.spec[?field])
    message: the vramshare controller may change only its own gate and the annotations of pods that have no node
  - expression: >-
      !{{ include "vramshare.cel.isConverted" "variables.old" }}
      || ['vramshare.io/memory', 'vramshare.io/memory-request'].all(name, !(name in variables.new.metadata.?annotations.orValue({}))
        || variables.new.metadata.?annotations[?name] == variables.old.metadata.?annotations[?name])
    message: a pod's share cannot change; make a new pod with the new amount
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-quota-pods
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-quota-pods, validationActions: [Deny]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-own-templates
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, DELETE], resources: [resourceclaimtemplates]}
  matchConditions:
  - name: is-the-controller
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:vramshare-controller'
  validations:
  - expression: "(object == null ? dyn(oldObject) : dyn(object)).metadata.name.startsWith('vramshare.gpus-')"
    message: the vramshare controller may make and delete only its own templates
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-own-templates
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-own-templates, validationActions: [Deny]}
{{- end }}
