{{- if include "vramshare.hasController" . }}
{{- $controller := include "vramshare.controller" . | fromJson }}
{{- $labels := include "vramshare.controllerLabels" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vramshare-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ $labels }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: vramshare-controller}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      serviceAccountName: vramshare-controller
      priorityClassName: {{ .Values.priorityClassName | quote }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson (merge (dict "kubernetes.io/os" "linux") ($controller.nodeSelector | default dict)) }}
      tolerations: {{ toJson ($controller.tolerations | default list) }}
      containers:
      - name: vramshare
        image: {{ include "vramshare.image" . | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        command:
        - vramshare
        - controller
        {{- if .Values.hami }}
        - --hami
        {{- end }}
        {{- range .Values.admission.deviceClasses }}
        - --device-class={{ . }}
        {{- end }}
        env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: VRAMSHARE_LOG_LEVEL, value: {{ .Values.logLevel }}}
        ports:
        - {name: http, containerPort: 9410}
        - {name: metrics, containerPort: 9411}
        startupProbe:
          httpGet: {path: /livez, port: http}
          periodSeconds: 1
          failureThreshold: 60
        livenessProbe:
          httpGet: {path: /livez, port: http}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: http}
          periodSeconds: 2
          timeoutSeconds: 5
        resources: {{ toJson ($controller.resources | default dict) }}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65534
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vramshare-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ $labels }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vramshare-controller
  labels: {{ $labels }}
rules:
# The policy vramshare-quota-pods narrows what it may patch.
- {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
- {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
- {apiGroups: [""], resources: [resourcequotas/status], verbs: [patch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch, patch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [list, watch, create, delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses], verbs: [list, watch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
# To learn who asks for the metrics, and whether they may.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vramshare-controller
  namespace: {{ .Release.Namespace }}
  labels: {{ $labels }}
rules:
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [vramshare-controller], verbs: [get, update]}
# OpenShift admits a pod with a fixed user only with this. Other clusters ignore it.
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [nonroot-v2], verbs: [use]}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: vramshare-controller
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels: {{ $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: vramshare-controller}
subjects:
- {kind: ServiceAccount, name: vramshare-controller, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
