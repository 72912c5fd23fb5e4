{{/* Short enough for the labels that a StatefulSet derives from it. */}}
{{- define "tunerd.name" -}}
{{- ternary .Release.Name (printf "%s-tunerd" .Release.Name) (contains "tunerd" .Release.Name) | trunc 44 | trimSuffix "-" -}}
{{- end }}

{{- define "tunerd.selector" -}}
app.kubernetes.io/name: tunerd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tunerd.labels" -}}
{{ include "tunerd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The rest of the volume is for the runs and the Hub's models. */}}
{{- define "tunerd.cacheSize" -}}
{{- $number := regexFind "^[0-9.]+" .Values.storage.size -}}
{{- printf "%.3f%sB" (mulf $number 0.4) (trimPrefix $number .Values.storage.size) -}}
{{- end }}
