{{- if not (regexMatch "^[a-z][-a-z0-9]{0,46}$" .Release.Name) }}
  {{- fail "KubeRay needs a release name that starts with a letter, has no dot and at most 47 characters." }}
{{- end -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "moeray.labels" . | nindent 4 }}
spec:
  serveConfigV2: |
    {{- include "moeray.serveConfig" . | trim | nindent 4 }}
  upgradeStrategy:
    type: {{ .Values.upgradeStrategy }}
  # KubeRay counts a new cluster as ready before its weights have loaded.
  rayClusterDeletionDelaySeconds: {{ eq .Values.upgradeStrategy "NewCluster" | ternary (int .Values.loadSeconds) 0 }}
  excludeHeadPodFromServeSvc: true
  serveService:
    spec:
      ports:
        # This Service selects every worker pod, but only the router's has a port of this name.
        - { name: serve, port: 8000, targetPort: api }
  rayClusterConfig:
    rayVersion: {{ .Values.rayVersion | quote }}
    authOptions:
      mode: token
      {{- with .Values.rayTokenSecret }}
      secretName: {{ quote . }}
      {{- end }}
    headGroupSpec:
      {{- include "moeray.group" (dict "root" . "node" "head" "own" .Values.head) | nindent 6 }}
    workerGroupSpecs:
      {{- $groups := list (dict "root" . "node" "main" "own" .Values.main) }}
      {{- range .Values.expertHosts }}
        {{- $groups = append $groups (dict "root" $ "node" (printf "experts-%s" .name) "own" .) }}
      {{- end }}
      {{- range $groups }}
      - groupName: {{ .node }}
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        {{- include "moeray.group" . | nindent 8 }}
      {{- end }}
