{{/* The Serve config: the same applications as in deploy/serve-hosts.yaml. */}}
{{- define "moeray.serveConfig" -}}
{{- $model := printf "/models/%s" .Values.model.path }}
{{- $hosts := list }}
{{- $names := dict }}
{{- range .Values.expertHosts }}
  {{- if hasKey $names .name }}{{ fail (printf "Two expertHosts are named %s." .name) }}{{ end }}
  {{- $_ := set $names .name true }}
  {{- if not .retired }}{{ $hosts = append $hosts . }}{{ end }}
{{- end }}
{{- if and (or .Values.expertHosts (gt (int .Values.expertReplicas) 1)) (lt (len $hosts) (int .Values.expertReplicas)) }}
  {{- fail "expertReplicas is more than the expertHosts that are not retired." }}
{{- end }}
{{- $args := dict "model" $model "node" "main" "host" "0.0.0.0" "port" 8000 }}
{{- $_ := set $args "cache_dir" "/var/cache/moeray/prefixes" }}
{{- if not (kindIs "invalid" .Values.cache.size) }}{{ $_ = set $args "cache_size" .Values.cache.size }}{{ end }}
{{- $_ = set $args "drain_timeout" .Values.drainSeconds }}
{{- $_ = set $args "expert_hosts" (not (empty $hosts)) }}
{{- $_ = set $args "expert_replicas" .Values.expertReplicas }}
{{- if and .Values.noApiKey .Values.apiKeyFile }}
  {{- fail "Give apiKeyFile or noApiKey, but not both." }}
{{- else if .Values.noApiKey }}
  {{- $_ = set $args "no_api_key" true }}
{{- else if .Values.apiKeyFile }}
  {{- $_ = set $args "api_key_file" .Values.apiKeyFile }}
{{- else if not .Values.apiKeySecret }}
  {{- fail "Anyone who reaches the Service could use the model. Name an apiKeySecret or an apiKeyFile. If it is meant to be open, set noApiKey: true." }}
{{- end }}
{{- $devices := list }}
{{- range until (int .Values.main.gpus) }}{{ $devices = append $devices (printf "cuda:%d" .) }}{{ end }}
{{- $_ = set $args "device" (join "," $devices | default "cpu") }}
proxy_location: Disabled
applications:
  - name: moeray
    import_path: moeray.cluster.application:build
    route_prefix: null
    args: {{ toJson (merge $args .Values.settings) }}
  {{- range $hosts }}
  {{- $own := dict "model" $model "node" (printf "experts-%s" .name) }}
  - name: experts-{{ .name }}
    import_path: moeray.cluster.application:build_host
    route_prefix: null
    {{- if eq (toString $.Values.settings.speculate) "mtp" }}{{ $_ := set $own "speculate" "mtp" }}{{ end }}
    args: {{ toJson (merge $own (.settings | default dict) (pick $.Values.settings "quantize" "experts_per_token")) }}
  {{- end }}
{{- end }}
