{{- range $type := list "gpu" "mig" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $type }}.vramshare.io
  labels: {{- include "vramshare.labels" $ | nindent 4 }}
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.vramshare.io' && device.attributes['gpu.vramshare.io'].type == '{{ $type }}'
  {{- if and $.Values.extendedResource (eq $type "gpu") }}
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
