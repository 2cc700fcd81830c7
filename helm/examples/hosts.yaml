# No GPU. Three machines hold two copies of the experts, so serving outlives any one of them.
image: registry.example.com/moeray:cpu
model:
  volume:
    nfs: { server: files.example.com, path: /models }
  path: DeepSeek-V3-Q4_K_M-00001-of-00009.gguf
apiKeySecret: moeray
main:
  cpu: 32
  memory: 64Gi
expertReplicas: 2
expertHosts:
  - { name: a, cpu: 32, memory: 448Gi }
  - { name: b, cpu: 32, memory: 448Gi }
  - { name: c, cpu: 16, memory: 448Gi, settings: { threads: 16 } }
