apiVersion: v1
kind: Service
metadata:
  name: {{ include "tunerd.name" . }}
  labels: {{- include "tunerd.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tunerd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int .Values.service.port }}, targetPort: grpc}
---
# Apart from the API's, so that a load balancer never exposes it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tunerd.name" . }}-metrics
  labels:
    {{- include "tunerd.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector: {{- include "tunerd.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
