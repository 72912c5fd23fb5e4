image:
  # Build docker/Dockerfile, and push it where the cluster can pull it.
  repository: tunerd
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gpu:
  # Each trains one run at a time. 0 trains on the CPU.
  count: 1
  resource: nvidia.com/gpu

resources:
  requests: {cpu: "4", memory: 48Gi}
  limits: {memory: 48Gi}

# The size of /dev/shm. What is used of it counts against the memory limit.
sharedMemory: 8Gi

# Stores the runs, the cache and the Hub's models. It must be a block volume, since SQLite does not work on NFS.
storage:
  size: 500Gi
  storageClassName: ""

# The time that a pod has to save its runs. The daemon's own deadline is 5 seconds less.
gracePeriodSeconds: 120

# The names of Secrets in the release's namespace.
secrets:
  # `token` contains the tokens that may do anything, one per line.
  token: tunerd-token
  # Set if that Secret also has `read-token`, for those that may only read.
  hasReadToken: false
  # `tls.crt` and `tls.key`. Without it there is no TLS.
  tls: ""
  # `ca.crt`. With it, a client also needs a certificate from that authority.
  clientCa: ""
  # `token`, for gated and private models on the Hugging Face Hub.
  hub: ""

# The folders and s3://, gs:// and hf:// prefixes that specs may name. Uploads and Hub models are always allowed.
allowPaths: [/data]

# The teams that share the daemon, with the keys of docs/teams.md. `secret` names a Secret that has the tenant's `token`,
# and any other `*_file` is a key of that Secret. For example:
#   vision: {secret: vision-keys, hub_token_file: hub-token, allow_paths: [/data/vision], max_devices: 2}
tenants: {}

# The daemon's other flags, without their dashes, such as `keep-runs-for: 30d` or `keep-labelled: ["ci=true:3d"]`.
# `cache-size` is 40% of storage.size unless it is given here.
flags:
  log-format: json

# For S3: AWS_ENDPOINT_URL here, and the keys from a Secret or the service account.
# For Google Cloud Storage: the service account's workload identity, or GOOGLE_APPLICATION_CREDENTIALS and a volume.
env: []
envFrom: []
serviceAccountName: ""

# For data and models, such as a claim at /data.
volumes: []
volumeMounts: []

service:
  type: ClusterIP
  port: 50051
  annotations: {}

networkPolicy:
  enabled: true
  # Who may reach the API. Default: the pods of the release's namespace.
  apiFrom: [{podSelector: {}}]
  # Who may reach /metrics. Default: the pods of any namespace.
  metricsFrom: [{namespaceSelector: {}}]

monitoring:
  # These two need the Prometheus operator. With tenants, it sends `read-token`, which must then be just one token.
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap with both dashboards, for Grafana's sidecar.
  dashboard: false
  # The labels by which the operator selects them.
  labels: {}

podAnnotations: {}
nodeSelector: {}
affinity: {}
tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
priorityClassName: ""
runtimeClassName: ""
