{{- define "moeray.labels" -}}
app.kubernetes.io/name: moeray
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The labels of the pod that runs the router. KubeRay copies a group's labels to its pods. */}}
{{- define "moeray.router" -}}
{{ include "moeray.labels" . }}
moeray-node: main
{{- end }}

{{/* What the head's group and the workers' share. Takes `root`, `node` and the group's `own` values. */}}
{{- define "moeray.group" -}}
{{- $values := .root.Values }}
{{- $head := eq .node "head" }}
{{- $main := eq .node "main" -}}
labels:
  moeray-node: {{ .node }}
rayStartParams:
  # Ray would otherwise claim 30% of the memory. Long prompts cross to the experts through main's.
  object-store-memory: {{ $main | ternary "2147483648" "536870912" | quote }}
template:
  metadata:
    labels:
      {{- include "moeray.labels" .root | nindent 6 }}
  spec:
    {{- with pick .own "nodeSelector" "tolerations" "runtimeClassName" }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
    imagePullSecrets: {{ toJson $values.imagePullSecrets }}
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: {{ add $values.drainSeconds 30 }}
    securityContext:
      runAsNonRoot: true
      fsGroup: 10001
      fsGroupChangePolicy: OnRootMismatch
    {{- if not $head }}
    affinity:
      # Two of them on one machine would share its memory bandwidth, and fail together.
      podAntiAffinity:
        preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app.kubernetes.io/name: moeray, ray.io/node-type: worker }
    volumes:
      - name: models
        {{- $claim := dict "persistentVolumeClaim" (dict "claimName" "models" "readOnly" true) }}
        {{- toYaml ($values.model.volume | default $claim) | nindent 8 }}
      {{- if $main }}
      - name: cache
        {{- toYaml ($values.cache.volume | default (dict "emptyDir" dict)) | nindent 8 }}
      {{- end }}
    {{- end }}
    containers:
      - name: ray
        image: {{ .own.image | default $values.image | quote }}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
            {{- with .own.capabilities }}
            add: {{ toJson . }}
            {{- end }}
        resources:
          # Limits alone make the pod Guaranteed, which the kubelet can give cores of its own.
          limits:
            cpu: {{ .own.cpu | quote }}
            memory: {{ .own.memory }}
            {{- with .own.gpus }}
            nvidia.com/gpu: {{ quote . }}
            {{- end }}
        {{- $keyed := not (or $values.noApiKey $values.apiKeyFile) }}
        {{- if or $keyed .own.env }}
        env:
          {{- if $keyed }}
          # The settings are read on whichever node Serve picks to build the application.
          - name: MOERAY_API_KEY
            valueFrom:
              secretKeyRef: { name: {{ quote $values.apiKeySecret }}, key: api-key }
          {{- end }}
          {{- with .own.env }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
        {{- end }}
        {{- if $head }}
        ports:
          - { name: gcs-server, containerPort: 6379 }
          - { name: dashboard, containerPort: 8265 }
          - { name: serve, containerPort: 8000 } # unused, but KubeRay requires it
        {{- else }}
        volumeMounts:
          - { name: models, mountPath: /models, readOnly: true }
          {{- if $main }}
          - { name: cache, mountPath: /var/cache/moeray }
          {{- end }}
        {{- end }}
        # To the others KubeRay adds a liveness probe that asks only Ray. Its readiness probe for
        # workers would wait for Serve's proxy, which is off.
        {{- if $main }}
        ports:
          - { name: api, containerPort: 8000 }
        livenessProbe:
          httpGet: { path: "/health?allow_loading=true", port: api }
          timeoutSeconds: 5
          periodSeconds: 10
          failureThreshold: {{ div (add $values.loadSeconds 9) 10 }}
        readinessProbe:
          httpGet: { path: /health, port: api }
          timeoutSeconds: 5
          periodSeconds: 10
          failureThreshold: 6 # the router holds requests through a short outage
        {{- else if not $head }}
        readinessProbe:
          httpGet: { path: /api/healthz, port: 52365 }
          timeoutSeconds: 5
        {{- end }}
        lifecycle:
          preStop:
            exec:
              {{- if $main }}
              command: [python, /opt/moeray/drain.py]
              {{- else }}
              # All pods are stopped at once, and the requests that are draining need this one.
              command: [sleep, "{{ add $values.drainSeconds 10 }}"]
              {{- end }}
{{- end }}
