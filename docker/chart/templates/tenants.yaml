{{- if .Values.tenants }}
{{- $tenants := dict }}
{{- range $name, $tenant := .Values.tenants }}
{{- $keys := merge (omit $tenant "secret") (dict "token_file" "token") }}
{{- range $key, $value := $keys }}
{{- if hasSuffix "_file" $key }}{{ $_ := set $keys $key (printf "/etc/tunerd/tenant/%s/%s" $name $value) }}{{ end }}
{{- end }}
{{- $_ := set $tenants $name $keys }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tunerd.name" . }}-tenants
  labels: {{- include "tunerd.labels" . | nindent 4 }}
data:
  tenants.yaml: {{ dict "tenants" $tenants | toJson | quote }}
{{- end }}
