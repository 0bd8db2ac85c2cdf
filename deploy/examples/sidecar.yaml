# A server with 16Gi and its sidecar with 2Gi, on the same GPU. A share serves one container, so each names a request
# of its own.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: with-sidecar}
spec:
  spec:
    devices:
      requests:
      - name: server
        exactly: {deviceClassName: gpu.vramshare.io}
      - name: sidecar
        exactly: {deviceClassName: gpu.vramshare.io}
      constraints:
      - matchAttribute: gpu.vramshare.io/uuid
      config:
      - requests: [server]
        opaque:
          driver: gpu.vramshare.io
          parameters: {apiVersion: vramshare.io/v1alpha1, kind: GpuMemory, limit: 16Gi}
      - requests: [sidecar]
        opaque:
          driver: gpu.vramshare.io
          parameters: {apiVersion: vramshare.io/v1alpha1, kind: GpuMemory, limit: 2Gi}
---
apiVersion: v1
kind: Pod
metadata: {name: with-sidecar}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: with-sidecar}
  initContainers:
  - name: sidecar
    restartPolicy: Always
    image: ubuntu:24.04
    command: [sleep, infinity]
    resources:
      claims: [{name: gpu, request: sidecar}]
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sleep, infinity]
    resources:
      claims: [{name: gpu, request: server}]
