# Redis, the registry and the workers. docs/deploy.md says what to make first.
apiVersion: v1
kind: ConfigMap
metadata: {name: retrace}
data:
  RETRACE_HOST: 0.0.0.0
  RETRACE_TLS_DIR: /tls
  RETRACE_STORE: /shared/store
  RETRACE_REDIS: retrace-redis:7610
  RETRACE_REGISTRY: retrace-registry:7601
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: retrace}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 500Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: retrace-redis}
spec: {selector: {app: retrace-redis}, ports: [{port: 7610}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: retrace-redis}
spec:
  selector: {matchLabels: {app: retrace-redis}}
  template:
    metadata: {labels: {app: retrace-redis}}
    spec:
      enableServiceLinks: false
      securityContext: {runAsUser: 10001, runAsNonRoot: true}
      containers:
        - name: redis
          image: redis:7.2
          # It keeps nothing: a run sends again whatever Redis forgets.
          args: [--port, "0", --tls-port, "7610", --save, "", --requirepass, $(RETRACE_REDIS_PASSWORD),
                 --tls-ca-cert-file, /tls/ca.crt, --tls-cert-file, /tls/tls.crt, --tls-key-file, /tls/tls.key]
          envFrom: [{secretRef: {name: retrace}}]
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: retrace-tls}}]
---
apiVersion: v1
kind: Service
metadata: {name: retrace-registry}
spec: {selector: {app: retrace-registry}, ports: [{port: 7601}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: retrace-registry}
spec:
  strategy: {type: Recreate} # Only one may write.
  selector: {matchLabels: {app: retrace-registry}}
  template:
    metadata: {labels: {app: retrace-registry}}
    spec:
      enableServiceLinks: false
      securityContext: {fsGroup: 10001, runAsNonRoot: true}
      containers:
        - name: registry
          image: retrace-cpu
          args: [serve, registry]
          envFrom: [{configMapRef: {name: retrace}}]
          readinessProbe: {tcpSocket: {port: 7601}} # The gRPC probe cannot speak TLS.
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}, {name: shared, mountPath: /shared}]
      volumes:
        - {name: tls, secret: {secretName: retrace-tls}}
        - {name: shared, persistentVolumeClaim: {claimName: retrace}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: retrace-rollout}
spec:
  replicas: 16
  selector: {matchLabels: {app: retrace-rollout}}
  template:
    metadata: {labels: {app: retrace-rollout}}
    spec:
      enableServiceLinks: false
      securityContext: {fsGroup: 10001, runAsNonRoot: true}
      containers:
        - name: rollout
          image: retrace-cpu
          args: [serve, rollout]
          envFrom: [{configMapRef: {name: retrace}}, {secretRef: {name: retrace}}]
          resources: {requests: {cpu: "1", memory: 1Gi}}
          livenessProbe: {tcpSocket: {port: 7620}, initialDelaySeconds: 30}
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}, {name: shared, mountPath: /shared}]
      volumes:
        - {name: tls, secret: {secretName: retrace-tls}}
        - {name: shared, persistentVolumeClaim: {claimName: retrace}}
