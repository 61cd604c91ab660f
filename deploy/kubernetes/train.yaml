# One run on two machines of four GPUs. A pod that is lost resumes from the shared checkpoint.
apiVersion: v1
kind: Service
metadata: {name: retrace-train}
spec: {clusterIP: None, publishNotReadyAddresses: true, selector: {app: retrace-train}}
---
# Torch's own traffic has no TLS, so only these pods may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: retrace-train}
spec:
  podSelector: {matchLabels: {app: retrace-train}}
  ingress: [{from: [{podSelector: {matchLabels: {app: retrace-train}}}]}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: retrace-train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata: {labels: {app: retrace-train}}
    spec:
      subdomain: retrace-train
      restartPolicy: OnFailure
      enableServiceLinks: false
      securityContext: {fsGroup: 10001, runAsNonRoot: true}
      containers:
        - name: train
          image: retrace-gpu
          command: [sh, -c]
          args:
            - >-
              exec torchrun --nnodes=2 --nproc-per-node=4 --node-rank="$JOB_COMPLETION_INDEX"
              --master-addr=retrace-train-0.retrace-train --master-port=29500
              -m retrace_services.trainer.job /shared/runs/first default
          envFrom: [{configMapRef: {name: retrace}}, {secretRef: {name: retrace}}]
          resources: {limits: {nvidia.com/gpu: 4}}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: memory, mountPath: /dev/shm}
      volumes:
        - {name: tls, secret: {secretName: retrace-tls}}
        - {name: shared, persistentVolumeClaim: {claimName: retrace}}
        - {name: memory, emptyDir: {medium: Memory}}
