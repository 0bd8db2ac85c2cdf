{{- /* `helm test` runs this pod. `kubectl vram verify` makes the same one. */}}
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: vramshare-test
  namespace: {{ .Release.Namespace }}
  annotations: {helm.sh/hook: test, helm.sh/hook-weight: "-1"}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.vramshare.io, capacity: {requests: {memory: 4Gi}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: vramshare-test
  namespace: {{ .Release.Namespace }}
  annotations: {helm.sh/hook: test}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  tolerations: {{ toJson .Values.tolerations }}
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  resourceClaims: [{name: gpu, resourceClaimTemplateName: vramshare-test}]
  containers:
  - name: verify
    image: {{ include "vramshare.image" . | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    command: [vramshare, verify]
    resources: {claims: [{name: gpu}]}
    securityContext:
      runAsNonRoot: true
      runAsUser: 65534
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
