# Each pod takes 48Gi where a GPU has that much free, and otherwise 24Gi. NVIDIA_GPU_MEMORY_LIMIT tells it which, in MiB.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: fallback}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        firstAvailable:
        - {name: large, deviceClassName: gpu.vramshare.io}
        - {name: small, deviceClassName: gpu.vramshare.io}
      config:
      - requests: [gpu/large]
        opaque:
          driver: gpu.vramshare.io
          parameters: {apiVersion: vramshare.io/v1alpha1, kind: GpuMemory, limit: 48Gi}
      - requests: [gpu/small]
        opaque:
          driver: gpu.vramshare.io
          parameters: {apiVersion: vramshare.io/v1alpha1, kind: GpuMemory, limit: 24Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: fallback}
spec:
  replicas: 2
  selector:
    matchLabels: {app: fallback}
  template:
    metadata:
      labels: {app: fallback}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: fallback}
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sleep, infinity]
        resources:
          claims: [{name: gpu}]
