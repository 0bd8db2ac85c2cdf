apiVersion: v1
kind: ServiceAccount
metadata:
  name: vramshare
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vramshare.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare
  labels: {{- include "vramshare.labels" . | nindent 4 }}
rules:
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
# Claims are listed only to rebuild a damaged record.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch, update]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/driver], resourceNames: [gpu.vramshare.io], verbs: ["associated-node:patch", "associated-node:update"]}
- {apiGroups: [vramshare.io], resources: [gpusharingpolicies], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
# To learn that a pod which waits for a borrower's memory is being deleted. The policy vramshare-own-node allows only
# dry runs, on the pods of the daemon's node.
- {apiGroups: [""], resources: [pods/status], verbs: [update]}
# To learn who asks for the metrics, and whether they may.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
# OpenShift admits a privileged pod only with this. Other clusters ignore it.
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vramshare
  labels: {{- include "vramshare.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: vramshare}
subjects:
- {kind: ServiceAccount, name: vramshare, namespace: {{ .Release.Namespace }}}
