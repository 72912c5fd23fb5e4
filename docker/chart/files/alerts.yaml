groups:
  - name: tunerd
    rules:
      - alert: TunerdStalled
        expr: tunerd_idle_seconds > 900 and ignoring (state) tunerd_run_state{state=~"preparing|running"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has done nothing for 15 minutes.
          description: >-
            `tunerd status {{ $labels.run }}` shows what it waits for. A job that hangs is restarted after --stall-timeout.
      - alert: TunerdWaiting
        expr: tunerd_waiting == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} stands still for a full disk or cache, or a missing file.
          description: >-
            `tunerd status {{ $labels.run }}` names the cause. Once that is fixed, the run continues by itself.
      - alert: TunerdNotFinite
        expr: increase(tunerd_skipped_steps_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} skipped steps whose loss or gradient was not finite.
          description: >-
            Lower optimizer.learning_rate with `tunerd update`, or start from a checkpoint with precision bf16.
      - alert: TunerdCrashLooping
        expr: increase(tunerd_restarts_total[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: The jobs of run {{ $labels.run }} keep dying.
          description: >-
            `tunerd logs {{ $labels.run }}` has the stacks. If they end by SIGKILL, raise the memory limit.
      - alert: TunerdRestarting
        expr: changes(process_start_time_seconds{job="tunerd"}[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: The daemon at {{ $labels.instance }} keeps being restarted.
          description: >-
            If its container is OOMKilled, raise the memory limit, or pause the run that it resumes each time.
      - alert: TunerdStaleCheckpoint
        expr: tunerd_run_state{state="running"} == 1 unless ignoring (state) tunerd_checkpoint_age_seconds < 3600
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has trained for over an hour with no checkpoint.
          description: >-
            Save it with `tunerd checkpoint {{ $labels.run }}`, and lower checkpoint.every with `tunerd update`.
      - alert: TunerdStarvedForData
        expr: rate(tunerd_data_wait_seconds_total[10m]) / rate(tunerd_step_duration_seconds_sum[10m]) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} waits for data for over a fifth of each step.
          description: >-
            Put the state folder on a faster disk, or give the daemon more cores.
      - alert: TunerdRunFailed
        expr: tunerd_run_state{state="failed"} == 1
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has failed.
          description: >-
            `tunerd status {{ $labels.run }}` gives the cause and the fix. `tunerd resume` goes on from its last checkpoint.
      - alert: TunerdLongQueue
        expr: max without (run) (tunerd_queued_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A run has waited for a device on {{ $labels.instance }} for over an hour.
          description: >-
            `tunerd list --state queued` has the runs, and `tunerd status` what each waits for. The daemon may still be drained.
      - alert: TunerdTenantLowDisk
        expr: (tunerd_runs_bytes + sum without (kind) (tunerd_cache_bytes{kind=~"uploads|models"})) / tunerd_tenant_disk_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tenant {{ $labels.tenant }} takes over 90% of its max_disk. At the limit, its runs are stopped.
          description: >-
            `tunerd cache` shows its largest runs. Delete some, give it keep_runs, or raise the limit.
      - alert: TunerdLowDisk
        expr: tunerd_disk_free_bytes / tunerd_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The disk of {{ $labels.instance }} is over 90% full.
          description: >-
            Run `tunerd cache --prune`, delete ended runs, or grow the volume. --cache-size and --keep-runs prevent it.
      - alert: TunerdDown
        expr: up{job="tunerd"} == 0 or absent(up{job="tunerd"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A daemon does not answer, or none is there to scrape.
          description: >-
            Read its log, or its pod's events. Once it starts again, it resumes its runs.
