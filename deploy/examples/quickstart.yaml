# Each pod made from this template reserves 8Gi of one GPU and can use no more.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: small-gpu}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.vramshare.io}
      config:
      - opaque:
          driver: gpu.vramshare.io
          parameters: {apiVersion: vramshare.io/v1alpha1, kind: GpuMemory, limit: 8Gi}
---
apiVersion: v1
kind: Pod
metadata: {name: quickstart}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: small-gpu}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sleep, infinity]
    resources:
      claims: [{name: gpu}]
