# A whole MIG instance of one profile. Hardware bounds its memory and its compute, so it takes no GpuMemory parameters.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: mig}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: mig.vramshare.io
          selectors:
          - cel: {expression: "device.attributes['gpu.vramshare.io'].profile == '1g.10gb'"}
---
apiVersion: v1
kind: Pod
metadata: {name: mig}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: mig}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sleep, infinity]
    resources:
      claims: [{name: gpu}]
