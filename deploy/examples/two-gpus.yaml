# One container with 40Gi of one GPU and 8Gi of another. The scheduler of Kubernetes 1.34 cannot place this.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: two-gpus}
spec:
  devices:
    requests:
    - name: train
      exactly: {deviceClassName: gpu.vramshare.io}
    - name: evaluate
      exactly: {deviceClassName: gpu.vramshare.io}
    # Without this both may land on one GPU, where they add up.
    constraints:
    - distinctAttribute: gpu.vramshare.io/uuid
    config:
    - requests: [train]
      opaque:
        driver: gpu.vramshare.io
        parameters: {apiVersion: vramshare.io/v1alpha1, kind: GpuMemory, limit: 40Gi}
    - requests: [evaluate]
      opaque:
        driver: gpu.vramshare.io
        parameters: {apiVersion: vramshare.io/v1alpha1, kind: GpuMemory, limit: 8Gi}
---
apiVersion: v1
kind: Pod
metadata: {name: two-gpus}
spec:
  resourceClaims:
  - {name: gpus, resourceClaimName: two-gpus}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sleep, infinity]
    resources:
      claims: [{name: gpus}]
