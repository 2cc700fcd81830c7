# See docs/kubernetes.md.

image: moeray:cpu # built from deploy/Dockerfile
imagePullSecrets: []
rayVersion: 2.61.0 # of the image

model:
  volume: {} # a volume source; without one, the claim named `models`
  path: model.gguf # in that volume

cache:
  volume: {} # a volume source; without one, prefixes are lost with the pod
  size: null # such as 200GB; without one, the limit that the volume remembers, or 20GiB

apiKeySecret: moeray # a Secret whose `api-key` clients must send
apiKeyFile: "" # in its place, a file in the main pod, as in /models/api-key
noApiKey: false # in place of both: anyone who reaches the Service may use it
rayTokenSecret: "" # a Secret whose `auth_token` guards Ray; without one, KubeRay makes it

# The flags of `moeray serve`, as in {max_context: 131072, kv_dtype: q8}.
settings: {}

loadSeconds: 3600 # a main pod that neither serves nor loads any further for this long is restarted
drainSeconds: 120 # how long open requests may go on when a pod is stopped
upgradeStrategy: None # or NewCluster, which needs a second set of machines

# Ray's head. It holds no weights.
head:
  cpu: 2
  memory: 4Gi

# The router, attention and the cache; and the experts, unless there are expertHosts.
main:
  cpu: 32
  memory: 512Gi
  gpus: 0

# One pod each, as in {name: a, cpu: 32, memory: 256Gi}. Add new ones at the end.
# Like `head` and `main`, each also takes image, env, capabilities, nodeSelector, tolerations and
# runtimeClassName.
expertHosts: []
expertReplicas: 1 # how many of them hold each expert

service:
  type: ClusterIP
  port: 8000

podMonitor:
  enabled: false # needs the Prometheus Operator
  interval: 15s
  labels: {} # those that your Prometheus selects PodMonitors by
