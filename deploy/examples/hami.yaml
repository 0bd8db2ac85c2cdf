# A pod that was written for HAMi. It runs as it is with the chart's value hami=true.
apiVersion: v1
kind: Pod
metadata:
  name: from-hami
  annotations: {nvidia.com/use-gputype: "A100,H100"}
spec:
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sleep, infinity]
    resources:
      limits:
        nvidia.com/gpu: 1
        nvidia.com/gpumem: 3000
