apiVersion: v2
name: vramshare
description: Share NVIDIA GPUs by memory, with requests and limits that hold
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
keywords: [gpu, nvidia, dra]
