# RBAC cannot tell one node's token from another's, so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vramshare-own-node
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
  - name: is-the-daemon
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:vramshare'
  variables:
  - name: node
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  - name: isSlice
    expression: request.resource.resource == 'resourceslices'
  - name: isClaim
    expression: request.resource.resource == 'resourceclaims'
  - name: versions
    expression: '[dyn(oldObject), dyn(object)].filter(it, it != null)'
  - name: statuses
    expression: variables.versions.map(it, it.?status.orValue({}))
  - name: othersEntries
    expression: variables.statuses.map(it, it.?devices.orValue([]).filter(d, d.driver != 'gpu.vramshare.io' || d.pool != variables.node))
  validations:
  - expression: >-
      !variables.isSlice || variables.node != '' && variables.versions.all(it,
        it.spec.driver == 'gpu.vramshare.io' && it.spec.?nodeName.orValue('') == variables.node && it.spec.pool.name == variables.node)
    message: a vramshare daemon may write only the gpu.vramshare.io slices of its own node
  - expression: >-
      !variables.isClaim || (variables.othersEntries[0] == variables.othersEntries[1]
        && variables.statuses[0].?allocation == variables.statuses[1].?allocation
        && variables.statuses[0].?reservedFor == variables.statuses[1].?reservedFor)
    message: a vramshare daemon may write only the status.devices of its own node's GPUs
  - expression: >-
      request.resource.resource != 'pods'
        || request.dryRun && variables.node != '' && variables.versions[0].spec.?nodeName.orValue('') == variables.node
    message: a vramshare daemon may change no pod, and see only those of its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vramshare-own-node
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec: {policyName: vramshare-own-node, validationActions: [Deny]}
