# One sharded fine-tune on two machines of eight GPUs: a Job for node 0, and an indexed Job for the other nodes.
# Only node 0 opens the database, so only it has the block volume that SQLite needs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: flux-database}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 5Gi}}
---
# For the checkpoints, the cache, the model and the result. uid 65532 must be able to write to it: fsGroup may not apply.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: flux-shared}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Ti}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: flux}
data:
  spec.yaml: |
    model: {path: black-forest-labs/FLUX.1-dev}
    method: full
    device: cuda
    datasets: [{path: s3://pictures/catalogue, resolution: 1024}]
    steps: 5000
    batch_size: 32
    export: s3://models/catalogue
---
apiVersion: v1
kind: Service
metadata: {name: flux-first}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: flux-first}
---
# A node proves a secret to join, but NCCL's and torch's own connections prove nothing. So nothing else may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: flux}
spec:
  podSelector: {matchLabels: {run: flux}}
  ingress: [{from: [{podSelector: {matchLabels: {run: flux}}}]}]
---
# This Job's result is the run's.
apiVersion: batch/v1
kind: Job
metadata: {name: flux-first}
spec:
  backoffLimit: 4
  podFailurePolicy:
    rules:
      # Being told to stop is neither success nor a failed try.
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      - {action: Ignore, onExitCodes: {operator: In, values: [143]}}
      # The run has failed, was refused or missed a gate, and node 0 has told the others to exit.
      - {action: FailJob, onExitCodes: {operator: In, values: [1, 2, 3]}}
  template:
    metadata: {labels: {run: flux}}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: tunerd
          args: [train, /etc/spec/spec.yaml, --state-dir=/state, --output=/var/lib/tunerd/out, --report=/var/lib/tunerd/report]
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: auto}
            - {name: PET_MASTER_ADDR, value: flux-first}
            - {name: PET_NODE_RANK, value: "0"}
            - {name: TUNERD_STOP_DEADLINE, value: 590s}
          # HF_TOKEN, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
          envFrom: [{secretRef: {name: flux-keys}}]
          resources:
            requests: {cpu: "32"}
            limits: {memory: 512Gi, nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spec, mountPath: /etc/spec, readOnly: true}
            - {name: database, mountPath: /state}
            - {name: shared, mountPath: /state/runs, subPath: runs}
            - {name: shared, mountPath: /state/cache, subPath: cache}
            - {name: shared, mountPath: /var/lib/tunerd}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: spec, configMap: {name: flux}}
        - {name: database, persistentVolumeClaim: {claimName: flux-database}}
        - {name: shared, persistentVolumeClaim: {claimName: flux-shared}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
# Its pods exit when node 0 has finished. One that starts after that waits for ever, so delete this Job with the first.
apiVersion: batch/v1
kind: Job
metadata: {name: flux-others}
spec:
  completionMode: Indexed
  # Both are one less than PET_NNODES.
  completions: 1
  parallelism: 1
  backoffLimit: 4
  podFailurePolicy:
    rules:
      # Being told to stop is neither success nor a failed try.
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      - {action: Ignore, onExitCodes: {operator: In, values: [143]}}
      # Node 0 has ended without a result, or this node's settings are wrong.
      - {action: FailJob, onExitCodes: {operator: In, values: [1, 2]}}
  template:
    metadata: {labels: {run: flux}}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: tunerd
          command: [tini, --, sh, -c, "PET_NODE_RANK=`expr $JOB_COMPLETION_INDEX + 1` exec tunerd serve --state-dir=/state"]
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: auto}
            - {name: PET_MASTER_ADDR, value: flux-first}
            - {name: TUNERD_STOP_DEADLINE, value: 590s}
          resources:
            requests: {cpu: "32"}
            limits: {memory: 512Gi, nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /state/runs, subPath: runs}
            - {name: shared, mountPath: /state/cache, subPath: cache}
            - {name: shared, mountPath: /var/lib/tunerd}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: flux-shared}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
