# Unlike KubeRay's own Service, this keeps to an old cluster until its successor has loaded.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "moeray.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "moeray.router" . | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: api }
