groups:
  - name: retrace
    rules:
      - alert: StalledRound
        expr: retrace_dagger_idle_seconds > 300
        annotations:
          summary: A run has made no progress for five minutes. See `retrace status` and the workers' logs.
      - alert: DeadWorker
        expr: up{job="rollout"} == 0
        for: 30s
        annotations:
          summary: The worker at {{ $labels.instance }} does not answer. Others take over its task.
      - alert: StaleCamera
        expr: retrace_policy_camera_silence_seconds > 2
        annotations:
          summary: A run has had no fresh frame for two seconds, so the robot has stopped.
