# Attention on one host, and the experts spread over others. See docs/cluster.md.
# To add or remove an expert host, add or remove its application and deploy this file again.
proxy_location: Disabled # the router listens itself, which is faster
applications:
  - name: moeray
    import_path: moeray.cluster.application:build
    route_prefix: null
    args: # the flags of `moeray serve`, and three more
      model: &model /models/DeepSeek-V3-Q4_K_M-00001-of-00009.gguf
      host: 127.0.0.1
      port: 8000
      # api_key_file: /etc/moeray/api-key # on the router's node; needed beyond loopback
      # cache_dir: /mnt/nvme/moeray # without it, ~/.cache/moeray of the user who runs Ray
      # cache_size: 200GB # without it, the folder keeps the limit that it has
      node: head # as in `ray start --labels moeray-node=head`, or a node's address
      expert_hosts: true
      expert_replicas: 1
  - name: experts-a
    import_path: moeray.cluster.application:build_host
    route_prefix: null
    args: { model: *model, node: a }
  - name: experts-b
    import_path: moeray.cluster.application:build_host
    route_prefix: null
    args: { model: *model, node: b }
