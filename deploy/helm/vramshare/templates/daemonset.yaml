{{- $kubelet := clean .Values.kubeletDir }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vramshare
  namespace: {{ .Release.Namespace }}
  labels: {{- include "vramshare.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vramshare}
  {{- with .Values.updateStrategy }}
  updateStrategy: {{ toJson . }}
  {{- else }}
  # The new daemon registers before the old one leaves, so the kubelet is never without one.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  {{- end }}
  template:
    metadata:
      labels: {{ include "vramshare.texts" (merge (include "vramshare.labels" . | fromYaml) (.Values.podLabels | default dict)) }}
      {{- with .Values.podAnnotations }}
      annotations: {{ include "vramshare.texts" . }}
      {{- end }}
    spec:
      serviceAccountName: vramshare
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # NVML names processes by their IDs on the host.
      hostPID: true
      # Longer than the longest call from the kubelet.
      terminationGracePeriodSeconds: 50
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ include "vramshare.affinity" . }}
      containers:
      - name: vramshare
        image: {{ include "vramshare.image" . | quote }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        command: [vramshare, run]
        env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: VRAMSHARE_HOST_ROOT, value: /host}
        - {name: VRAMSHARE_DRIVER_ROOT, value: {{ clean .Values.driverRoot | quote }}}
        - {name: VRAMSHARE_KUBELET_DIR, value: {{ quote $kubelet }}}
        - {name: VRAMSHARE_CDI_DIR, value: {{ clean .Values.cdiDir | quote }}}
        - {name: VRAMSHARE_LOG_LEVEL, value: {{ .Values.logLevel }}}
        # Keeps an NVIDIA runtime from mounting the driver here, which would stop it from being unloaded.
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        {{- with .Values.driverSpec }}
        - {name: VRAMSHARE_DRIVER_SPEC, value: {{ quote . }}}
        {{- end }}
        {{- with .Values.hookDir }}
        - {name: VRAMSHARE_HOOK_DIR, value: {{ clean . | quote }}}
        {{- end }}
        {{- range .Values.extraEnv }}
        - {{ hasKey . "value" | ternary (dict "name" .name "value" (include "vramshare.text" .value)) . | toJson }}
        {{- end }}
        ports:
        - {name: http, containerPort: 9410}
        - {name: metrics, containerPort: 9411}
        startupProbe:
          httpGet: {path: /livez, port: http}
          periodSeconds: 1
          failureThreshold: 300
        livenessProbe:
          httpGet: {path: /livez, port: http}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: http}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 2
        resources: {{ toJson .Values.resources }}
        # To open the GPUs, and to set limits on and stop other containers' cgroups.
        securityContext: {privileged: true, runAsUser: 0}
        volumeMounts:
        - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
        - {name: cgroups, mountPath: /sys/fs/cgroup}
        - {name: plugin, mountPath: {{ printf "%s/plugins/gpu.vramshare.io" $kubelet | quote }}}
        - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
        - {name: cdi, mountPath: {{ clean .Values.cdiDir | quote }}}
        - {name: run, mountPath: /run/vramshare}
        {{- with .Values.hookDir }}
        - {name: hooks, mountPath: {{ print . "/gpu.vramshare.io" | clean | quote }}}
        {{- end }}
      volumes:
      - {name: host, hostPath: {path: /, type: Directory}}
      - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
      - {name: plugin, hostPath: {path: {{ printf "%s/plugins/gpu.vramshare.io" $kubelet | quote }}, type: DirectoryOrCreate}}
      - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}}
      - {name: cdi, hostPath: {path: {{ clean .Values.cdiDir | quote }}, type: DirectoryOrCreate}}
      - {name: run, hostPath: {path: /run/vramshare, type: DirectoryOrCreate}}
      {{- with .Values.hookDir }}
      - {name: hooks, hostPath: {path: {{ print . "/gpu.vramshare.io" | clean | quote }}, type: DirectoryOrCreate}}
      {{- end }}
