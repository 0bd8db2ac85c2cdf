# Values for JupyterHub's Helm chart. Users pick a profile when they start their server.
singleuser:
  profileList:
  - display_name: "GPU: 2Gi, and up to 16Gi while it is free"
    default: true
    kubespawner_override:
      extra_resource_limits: {vramshare.io/memory: 16Gi, vramshare.io/memory-request: 2Gi}
  - display_name: "GPU: 24Gi"
    kubespawner_override:
      extra_annotations: {vramshare.io/memory: 24Gi}
