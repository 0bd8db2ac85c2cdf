# Two vLLM servers on one 80Gi GPU. vLLM sizes itself to the memory that it sees, which is the limit, so give it a
# limit alone: memory borrowed above a request can be recalled, and vLLM never gives any back.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: vllm}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.vramshare.io}
      config:
      - opaque:
          driver: gpu.vramshare.io
          parameters: {apiVersion: vramshare.io/v1alpha1, kind: GpuMemory, limit: 36Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  replicas: 2
  # The GPU has no room for a third server during an update.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: vllm}
      containers:
      - name: main
        image: vllm/vllm-openai
        # 0.9 of 36Gi, not of the card.
        command: [vllm, serve, Qwen/Qwen2.5-7B-Instruct, --gpu-memory-utilization=0.9]
        ports:
        - {name: http, containerPort: 8000}
        readinessProbe:
          httpGet: {path: /health, port: http}
        resources:
          claims: [{name: gpu}]
