{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tunerd.name" . }}
  labels: {{- include "tunerd.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tunerd.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - {ports: [{port: grpc}], from: {{ toJson .Values.networkPolicy.apiFrom }}}
    - {ports: [{port: metrics}], from: {{ toJson .Values.networkPolicy.metricsFrom }}}
{{- end }}
