{{- $secrets := .Values.secrets }}
{{- if and $secrets.clientCa (not $secrets.tls) }}{{ fail "secrets.clientCa needs secrets.tls" }}{{ end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "tunerd.name" . }}
  labels: {{- include "tunerd.labels" . | nindent 4 }}
spec:
  # A daemon owns its runs. For more daemons, install more releases.
  replicas: 1
  serviceName: {{ include "tunerd.name" . }}-metrics
  # Otherwise a pod that never became ready would block the upgrade that fixes it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tunerd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tunerd.labels" . | nindent 8 }}
      # The daemon reads the tenants when it starts, so a change to them replaces the pod.
      annotations: {{ merge (dict "checksum/tenants" (toJson .Values.tenants | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      terminationGracePeriodSeconds: {{ int .Values.gracePeriodSeconds }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        # Or every start would walk the whole cache.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- range $key := list "serviceAccountName" "priorityClassName" "runtimeClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: tunerd
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --stop-deadline={{ sub (int .Values.gracePeriodSeconds) 5 }}s
            - --token-file=/etc/tunerd/token/token
            {{- if $secrets.hasReadToken }}
            - --read-token-file=/etc/tunerd/token/read-token
            {{- end }}
            {{- if $secrets.tls }}
            - --tls-cert=/etc/tunerd/tls/tls.crt
            - --tls-key=/etc/tunerd/tls/tls.key
            {{- end }}
            {{- if $secrets.clientCa }}
            - --tls-client-ca=/etc/tunerd/client-ca/ca.crt
            {{- end }}
            {{- range .Values.allowPaths }}
            - {{ printf "--allow-path=%s" . | quote }}
            {{- end }}
            {{- if .Values.tenants }}
            - --tenants=/etc/tunerd/tenants/tenants.yaml
            {{- end }}
            {{- if not (or (hasKey .Values.flags "cache-size") (contains "TUNERD_CACHE_SIZE" (toJson .Values.env))) }}
            - --cache-size={{ include "tunerd.cacheSize" . }}
            {{- end }}
            {{- range $flag, $values := .Values.flags }}
            {{- range $value := ternary $values (list $values) (kindIs "slice" $values) }}
            - {{ printf "--%s=%v" $flag (ternary $value (int $value) (kindIs "string" $value)) | quote }}
            {{- end }}
            {{- end }}
          env:
            {{- with $secrets.hub }}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          # They ask only whether the daemon answers. A job that hangs is the daemon's to restart.
          startupProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 10, timeoutSeconds: 8}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 20, timeoutSeconds: 8, failureThreshold: 9}
          {{- $gpus := ternary (dict .Values.gpu.resource .Values.gpu.count) dict (gt (int .Values.gpu.count) 0) }}
          resources: {{ mergeOverwrite (dict "limits" $gpus) (deepCopy .Values.resources) | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tunerd}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- range $key := list "token" "tls" "clientCa" }}
            {{- if get $secrets $key }}
            - {name: {{ kebabcase $key }}, mountPath: /etc/tunerd/{{ kebabcase $key }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if .Values.tenants }}
            - {name: tenants, mountPath: /etc/tunerd/tenants, readOnly: true}
            {{- end }}
            {{- range $name, $_ := .Values.tenants }}
            - {name: tenant-{{ sha256sum $name | trunc 12 }}, mountPath: /etc/tunerd/tenant/{{ $name }}, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}}
        {{- range $key := list "token" "tls" "clientCa" }}
        {{- with get $secrets $key }}
        - {name: {{ kebabcase $key }}, secret: {secretName: {{ quote . }}, defaultMode: 288}}
        {{- end }}
        {{- end }}
        {{- if .Values.tenants }}
        - {name: tenants, configMap: {name: {{ include "tunerd.name" . }}-tenants}}
        {{- end }}
        {{- range $name, $tenant := .Values.tenants }}
        - {name: tenant-{{ sha256sum $name | trunc 12 }}, secret: {secretName: {{ quote $tenant.secret }}, defaultMode: 288}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.storage.size }}}}
        {{- with .Values.storage.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
