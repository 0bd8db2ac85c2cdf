{{- $apiVersion := include "vramshare.mutatingVersion" . }}
{{- $converts := and $apiVersion (include "vramshare.hasController" .) }}
{{- if $converts }}
# Turns a share in a pod's limits or annotations into a claim from a template, which the controller supplies.
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicy
metadata:
  name: vramshare-convert
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  # It sees every pod, so no failure of its own may refuse one. vramshare-pods refuses what it leaves unconverted.
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  matchConditions:
  - name: asks-for-a-share
    expression: >-
      (request.operation == 'CREATE' || {{ include "vramshare.cel.isConverted" "dyn(oldObject)" }})
      && ({{ include "vramshare.cel.mayAsk" (list "dyn(object)" .) | indent 8 | trim }})
  variables:
  {{- include "vramshare.cel.shorthand" . | indent 2 }}
  # An init container has ended before the others start, so it uses the claim of one that asks for the same.
  - name: owners
    expression: >-
      variables.asks.map(ask, ask.container.endsFirst ? variables.asks.filter(it, it.template == ask.template)[0] : ask)
  - name: entries
    expression: >-
      variables.owners.map(ask, [ask.container.name].map(name, {'resourceClaimTemplateName': ask.template,
        'name': dyn('vramshare-' + (size(name) <= 53 ? name : name.substring(0, 26) + name.substring(size(name) - 27)))})[0])
  - name: stored
    expression: variables.pod.spec.?resourceClaims.orValue([])
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        size(variables.asks) == 0 || size(variables.faults) > 0 ? []
        : variables.askers.transformList(i, c, JSONPatch{op: 'add', path: c.path + '/resources', value: {
            'limits': dyn(c.limits.transformMap(name, text, !(name in variables.names), text)),
            'requests': dyn(c.requests.transformMap(name, text, !(name in variables.names), text)),
            'claims': dyn(c.claims + [{'name': variables.entries[i].name}].filter(new, !c.claims.exists(old, old.name == new.name)))}})
          + [JSONPatch{op: 'add', path: '/spec/resourceClaims', value:
            variables.stored.map(old, variables.entries.filter(new, new.name == old.name)[?0].orValue(old))
            + variables.entries.transformList(i, new,
              variables.owners[i].container.name == variables.askers[i].name && !variables.stored.exists(old, old.name == new.name), new)}]
---
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: vramshare-convert
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-convert}
{{- end }}
---
# Refuses a mistaken share when its workload is applied, and any share that would otherwise be ignored.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-pods
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  # It sees every pod, so no failure of its own may refuse one.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [replicationcontrollers]}
    - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, replicasets, statefulsets, daemonsets]}
    - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
  matchConditions:
  - name: asks-for-a-new-share
    expression: >-
      [{{ include "vramshare.cel.pod" "object" }}].exists(pod, ('vramshare.io/memory' in object.metadata.?annotations.orValue({})
        || {{ include "vramshare.cel.mayAsk" (list "pod" .) | indent 8 | trim }})
        && (request.operation == 'CREATE' || pod != {{ include "vramshare.cel.pod" "oldObject" }}))
  variables:
  {{- include "vramshare.cel.shorthand" . | indent 2 }}
  validations:
  - expression: size(variables.faults) == 0
    messageExpression: string(variables.faults[0])
    # Shown when the fault is too long to quote.
    message: a pod asks for a share with vramshare.io/memory and vramshare.io/memory-request, and amounts such as 8Gi
  - expression: >-
      !('vramshare.io/memory' in object.metadata.?annotations.orValue({})) || size(variables.defaults) + size(variables.asks) > 0
    message: the annotation vramshare.io/memory does not reach the pods from here; move it to the metadata of the pod template
  {{- if $converts }}
  - expression: size(variables.asks) == 0 || request.kind.kind != 'Pod'
    message: the pod's share was not turned into a claim, since vramshare-convert is not in force; run kubectl vram doctor
  {{- else }}
  - expression: size(variables.asks) == 0
    message: >-
      this cluster cannot turn a share in limits or annotations into a claim, which takes
      {{ if $apiVersion }}the chart's value controller.enabled{{ else }}MutatingAdmissionPolicy{{ end }};
      use a claim from kubectl vram template
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-pods
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-pods, validationActions: [Deny]}
