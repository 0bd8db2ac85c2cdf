# Values for the Helm chart of vLLM's production stack, which has no field for claims or for other resources.
# Each replica gets 36Gi, so two fit on an 80GB card. vLLM sizes its cache to the memory that it sees.
servingEngineSpec:
  # The claim brings the driver, so NVIDIA's runtime is not needed.
  runtimeClassName: ""
  modelSpec:
  - name: qwen
    repository: vllm/vllm-openai
    tag: latest
    modelURL: Qwen/Qwen2.5-7B-Instruct
    replicaCount: 2
    requestCPU: 4
    requestMemory: 16Gi
    requestGPU: 1
    podAnnotations: {vramshare.io/memory: 36Gi}
