{{- $labels := merge (include "tunerd.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tunerd.name" . }}
  labels: {{ toJson $labels }}
spec:
  # The alerts know the daemon by job="tunerd".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "tunerd.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      interval: 15s
      {{- if .Values.tenants }}
      {{- if not .Values.secrets.hasReadToken }}{{ fail "with tenants, monitoring.serviceMonitor needs secrets.hasReadToken" }}{{ end }}
      authorization: {credentials: {name: {{ quote .Values.secrets.token }}, key: read-token}}
      {{- end }}
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tunerd.name" . }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tunerd.name" . }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  tunerd.json: {{ .Files.Get "files/dashboard.json" | toJson }}
  tunerd-fleet.json: {{ .Files.Get "files/fleet.json" | toJson }}
{{- end }}
