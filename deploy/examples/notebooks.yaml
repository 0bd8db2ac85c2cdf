# Four notebooks, each sure of 8Gi and free to borrow up to 40Gi. On an 80Gi GPU they divide the 48Gi that nobody
# reserved, so each can reach 20Gi. With `borrowing: Idle` in the GpuSharingPolicy, each can reach 40Gi while the others
# leave it free, and the largest borrower is stopped when the GPU runs short.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: notebook}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.vramshare.io}
      config:
      - opaque:
          driver: gpu.vramshare.io
          parameters: {apiVersion: vramshare.io/v1alpha1, kind: GpuMemory, request: 8Gi, limit: 40Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: notebook}
spec:
  replicas: 4
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: notebook}
  template:
    metadata:
      labels: {app: notebook}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: notebook}
      containers:
      - name: main
        image: tensorflow/tensorflow:latest-gpu-jupyter
        env:
        # Otherwise TensorFlow takes all that it may at once.
        - {name: TF_FORCE_GPU_ALLOW_GROWTH, value: "true"}
        ports:
        - {name: http, containerPort: 8888}
        resources:
          claims: [{name: gpu}]
