# One machine: attention on its GPU, and the experts in its RAM.
image: registry.example.com/moeray:cuda
model:
  volume:
    persistentVolumeClaim: { claimName: models, readOnly: true }
  path: DeepSeek-V3-Q4_K_M-00001-of-00009.gguf
cache:
  volume:
    persistentVolumeClaim: { claimName: moeray-cache }
  size: 200GB
apiKeySecret: moeray
settings:
  max_context: 131072
main:
  cpu: 60
  memory: 480Gi
  gpus: 1
  capabilities: [SYS_NICE] # for binding memory to NUMA nodes under a seccomp profile
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
podMonitor:
  enabled: true
