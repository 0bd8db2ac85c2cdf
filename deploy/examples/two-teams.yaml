# Two teams with budgets. Research has room for two of its three pods, and the third waits until one of them ends.
apiVersion: v1
kind: Namespace
metadata: {name: research}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: gpus, namespace: research}
spec:
  hard:
    vramshare.io/memory: 16Gi         # reserved
    limits.vramshare.io/memory: 64Gi  # with what its pods may borrow
---
apiVersion: v1
kind: Namespace
metadata: {name: serving}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: gpus, namespace: serving}
spec:
  hard: {vramshare.io/memory: 48Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trials, namespace: research}
spec:
  replicas: 3
  selector:
    matchLabels: {app: trials}
  template:
    metadata:
      labels: {app: trials}
    spec:
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sleep, infinity]
        resources:
          limits: {vramshare.io/memory: 20Gi, vramshare.io/memory-request: 8Gi}
---
apiVersion: v1
kind: Pod
metadata: {name: model, namespace: serving}
spec:
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sleep, infinity]
    resources:
      limits: {vramshare.io/memory: 40Gi}
