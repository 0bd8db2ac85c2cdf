image:
  # Build it from deploy/Dockerfile and push it to a registry that your nodes reach.
  repository: vramshare
  # Empty means the chart's appVersion.
  tag: ""
  # For example sha256:4f53…. It wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where the NVIDIA driver is installed on the nodes.
# Host packages: /. GPU Operator: /run/nvidia/driver. GKE: /home/kubernetes/bin/nvidia.
driverRoot: /
# A CDI spec on the nodes to take driver mounts from. Empty runs the image's nvidia-ctk.
driverSpec: ""
kubeletDir: /var/lib/kubelet
cdiDir: /var/run/cdi
# Where to install the hooks on the nodes. Empty uses kubeletDir or /run, whichever is not mounted noexec.
# Set it if both are, or if /run is and GPU pods have `hostUsers: false`.
hookDir: ""

# The spec of the GpuSharingPolicy called "default"; see `kubectl explain gpusharingpolicy.spec`.
# For example: {maxSharesPerGpu: 16, reservedMemory: 1Gi}
policy: {}

# Serve `nvidia.com/gpu: 1` with a whole GPU. No device plugin may offer that resource on the same nodes.
extendedResource: false

# Read HAMi's resources, annotations and quota key too. Uninstall HAMi first.
hami: false

# It keeps quotas, and supplies the claims of pods that ask for a share in their limits or annotations.
controller:
  enabled: true
  # One leads, and the others stand by.
  replicas: 1
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  nodeSelector: {}
  tolerations: []

admission:
  # Copy a claim's request into capacity.requests, where the cluster serves MutatingAdmissionPolicy.
  reserve: true
  # Refuse mistakes in claims, templates and classes when they are applied.
  validate: true
  # Your own DeviceClasses that select this driver's GPUs.
  deviceClasses: []

# These need the Prometheus Operator's CRDs.
monitoring:
  podMonitor: false
  alerts: false
  # Labels by which your Prometheus selects them.
  labels: {}

logLevel: info
# For example: [{name: CUDA_DISABLE_CONTROL_DP, value: "true"}]
extraEnv: []
resources:
  requests: {cpu: 10m, memory: 64Mi}
priorityClassName: system-node-critical
podAnnotations: {}
podLabels: {}
# Empty starts the new daemon before the old one leaves, on a tenth of the nodes at a time.
updateStrategy: {}
nodeSelector: {}
# A node must match this as well as gpuNodeLabels.
affinity: {}
tolerations:
- operator: Exists
# Nodes with any of these labels run the daemon. Empty means all nodes.
gpuNodeLabels:
- nvidia.com/gpu.present
- feature.node.kubernetes.io/pci-10de.present
- feature.node.kubernetes.io/pci-0300_10de.present
- feature.node.kubernetes.io/pci-0302_10de.present
- cloud.google.com/gke-accelerator
- kubernetes.azure.com/accelerator
