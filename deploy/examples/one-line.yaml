# A share with no claim to write: the pod reserves 8Gi of one GPU, and can use no more.
apiVersion: v1
kind: Pod
metadata: {name: one-line}
spec:
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sleep, infinity]
    resources:
      limits: {vramshare.io/memory: 8Gi}
