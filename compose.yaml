# Start this with `./just up`, which writes the configuration and sets the variables.
# Profiles: `cpu` or `gpu` for the whole stack, and `jetson` for the robot's two services.
# All use the host's network, so that everything stays on its loopback.
name: retrace

x-container: &container
  network_mode: host
  restart: unless-stopped
  user: ${RETRACE_USER:-10001}
  security_opt: ["no-new-privileges:true"]

# Folders are mounted at their own paths, so that one setting means the same inside and out.
x-home: &home
  type: bind
  source: ${RETRACE_HOME:-${HOME}/.retrace}
  target: ${RETRACE_HOME:-${HOME}/.retrace}
x-tls: &tls
  type: bind
  source: ${RETRACE_TLS_DIR:-/dev/null}
  target: ${RETRACE_TLS_DIR:-/unset/tls}
  read_only: true

x-service: &service
  <<: *container
  init: true
  stop_grace_period: 20s
  environment:
    HOME: /tmp
    USER: retrace
    RETRACE_HOME: ${RETRACE_HOME:-${HOME}/.retrace}
    RETRACE_MODEL: ${RETRACE_MODEL_DIR:-default}
    RETRACE_HOST:
    RETRACE_PORT:
    RETRACE_TLS_DIR:
    RETRACE_REGISTRY:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_ENDPOINT_URL:
    AWS_DEFAULT_REGION:
  volumes:
    - *home
    - *tls
    - type: bind
      source: ${RETRACE_STORE_DIR:-/dev/null}
      target: ${RETRACE_STORE_DIR:-/unset/store}
    - type: bind
      source: ${RETRACE_MODEL_DIR:-/dev/null}
      target: ${RETRACE_MODEL_DIR:-/unset/model}
      read_only: true
    - type: bind
      source: ${RETRACE_SCENES:-/dev/null}
      target: ${RETRACE_SCENES:-/unset/scenes}
      read_only: true

x-cpu: &cpu
  <<: *service
  image: retrace-cpu
  pull_policy: never
x-gpu: &gpu
  <<: *service
  image: retrace-gpu
  pull_policy: never
  profiles: [gpu]
  shm_size: 1g
x-gpus: &gpus
  reservations:
    devices: [{driver: nvidia, count: all, capabilities: [gpu, compute, utility, graphics]}]
x-jetson: &jetson
  <<: *service
  image: retrace-jetson
  pull_policy: never
  profiles: [jetson]
  runtime: nvidia
  group_add: [video] # For the GPU's device files.

services:
  # One service builds each image, and the others use it.
  registry:
    <<: *cpu
    profiles: [cpu, gpu]
    build: {context: ., dockerfile: deploy/Dockerfile.cpu}
    command: [serve, registry]
  places: {<<: *cpu, profiles: [cpu, gpu], command: [serve, places]}
  policy: {<<: *cpu, profiles: [cpu, gpu], command: [serve, policy]}
  trainer: {<<: *cpu, profiles: [cpu], command: [serve, trainer]}
  rollout:
    <<: *cpu
    profiles: [cpu]
    command: [serve, rollout]
    deploy:
      replicas: ${RETRACE_WORKERS:-2}

  trainer-gpu:
    <<: *gpu
    build: {context: ., dockerfile: deploy/Dockerfile.gpu}
    command: [serve, trainer]
    deploy: {resources: *gpus}
  rollout-gpu:
    <<: *gpu
    command: [serve, rollout]
    deploy:
      resources: *gpus
      replicas: ${RETRACE_WORKERS:-2}

  places-jetson:
    <<: *jetson
    build: {context: ., dockerfile: deploy/Dockerfile.jetson}
    command: [serve, places]
  policy-jetson: {<<: *jetson, command: [serve, policy]}

  redis:
    <<: *container
    profiles: [cpu, gpu]
    image: redis:7.2
    entrypoint: [redis-server, "${RETRACE_HOME:-${HOME}/.retrace}/redis.conf"]
    volumes: [*home, *tls]
  prometheus:
    <<: *container
    profiles: [cpu, gpu]
    image: prom/prometheus:v2.53.4
    working_dir: ${RETRACE_HOME:-${HOME}/.retrace}
    command:
      - --config.file=prometheus.yml
      - --storage.tsdb.path=prometheus
      - --web.listen-address=127.0.0.1:${RETRACE_PROMETHEUS_PORT:-7611}
    volumes: [*home, *tls]
  grafana:
    profiles: [cpu, gpu]
    image: grafana/grafana:11.6.0
    network_mode: host
    restart: unless-stopped
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: ${RETRACE_GRAFANA_PORT:-7612}
      GF_AUTH_ANONYMOUS_ENABLED: "true" # As a viewer. There is no administrator to guess.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      RETRACE_PROMETHEUS_PORT: ${RETRACE_PROMETHEUS_PORT:-7611}
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
