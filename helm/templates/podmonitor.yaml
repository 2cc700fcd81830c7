{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "moeray.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "moeray.router" . | nindent 6 }}
  podMetricsEndpoints:
    - port: api
      interval: {{ .Values.podMonitor.interval }}
      {{- if not .Values.noApiKey }}
      authorization:
        credentials:
          name: {{ required "The PodMonitor needs the key in a Secret. Name it as apiKeySecret." .Values.apiKeySecret | quote }}
          key: api-key
      {{- end }}
      relabelings:
        # The alerts expect this job, and the dashboard an instance that outlives its pod.
        - { targetLabel: job, replacement: moeray }
        - { targetLabel: instance, replacement: "{{ .Release.Namespace }}/{{ .Release.Name }}" }
{{- end }}
