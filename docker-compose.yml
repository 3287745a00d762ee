# cp .env.example .env, fill it in, then: docker compose up --build --detach
name: tokenmill

x-no-telemetry: &no-telemetry
  DO_NOT_TRACK: "1"
  HF_HUB_DISABLE_TELEMETRY: "1"
  PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it in .env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in .env}

x-job-environment: &job-environment
  <<: [*no-telemetry, *s3-keys]
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://s3:8333
  HF_TOKEN: ${HF_TOKEN:-}
  TOKENMILL_STORE: s3://tokenmill/store
  # Whoever can start a run can make a worker read, write and connect to these, and nothing else.
  TOKENMILL_ALLOW_CODE: ${TOKENMILL_ALLOW_CODE:-}
  TOKENMILL_ALLOW_SOURCES: ${TOKENMILL_ALLOW_SOURCES:-s3://tokenmill/corpora,s3://tokenmill/recipes,s3://tokenmill/store/datasets}
  TOKENMILL_ALLOW_STORES: s3://tokenmill/store
  TOKENMILL_ALLOW_EXECUTORS: tcp://dask-scheduler:8786

x-worker-environment: &worker-environment
  <<: *job-environment
  PREFECT_API_AUTH_STRING: ${PREFECT_AUTH_STRING:?set it in .env}
  PREFECT_API_URL: http://server:4200/api
  TOKENMILL_REPORTS_URL: ${TOKENMILL_REPORTS_URL:-http://127.0.0.1:5200}

x-tokenmill: &tokenmill
  build: {context: ., dockerfile: deployments/Dockerfile}
  user: "1000"
  init: true
  restart: unless-stopped
  environment: *worker-environment

x-often: &often
  interval: 5s
  timeout: 10s
  retries: 40

services:
  postgres:
    image: postgres:17.6-alpine
    command: [postgres, -h, 0.0.0.0, -p, "5432"]
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *often
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, prefect]

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 gateway checks keys, so the other parts stay on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    restart: unless-stopped
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  server:
    <<: *tokenmill
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      <<: *no-telemetry
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH_STRING:?set it in .env}
      # By default Prefect answers the pages of every origin.
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      # Kept in memory, a run's lease would be lost in a restart, and its deployment blocked for good.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres:5432/prefect
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/tokenmill/ui
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["server:/home/tokenmill/.prefect"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]

  setup:
    <<: *tokenmill
    command:
      - sh
      - -c
      - python -m tokenmill.deployments.demo s3://tokenmill && tokenmill deploy s3://tokenmill/recipes/demo.yaml
    restart: "no"
    depends_on:
      s3: {condition: service_healthy}
      server: {condition: service_healthy}

  # Shows the store, and each run's report and manifest. It asks for the UI's login.
  explorer:
    <<: *tokenmill
    command: [python, -m, tokenmill.deployments.explorer, 0.0.0.0, "5200"]
    environment:
      <<: *worker-environment
      HF_TOKEN: ""
      PREFECT_UI_URL: ${PREFECT_UI_URL:-http://127.0.0.1:4200}
    ports: ["127.0.0.1:5200:5200"]
    depends_on:
      server: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5200/health')"]

  # docker compose up --detach --scale worker=3
  worker:
    <<: *tokenmill
    command: [prefect, worker, start, --pool, tokenmill, --limit, "2", --with-healthcheck]
    environment:
      <<: *worker-environment
      PREFECT_WORKER_WEBSERVER_HOST: 127.0.0.1
      PREFECT_WORKER_WEBSERVER_PORT: "8080"
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]

  dask-scheduler:
    <<: *tokenmill
    profiles: [dask]
    command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:8787"]
    environment: *no-telemetry
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8787/health')"]

  dask-worker:
    <<: *tokenmill
    profiles: [dask]
    command: [dask, worker, "tcp://dask-scheduler:8786", --nthreads, "2", --no-dashboard, --dashboard-address, "127.0.0.1:8790"]
    environment: *job-environment
    deploy: {replicas: 2}
    depends_on:
      dask-scheduler: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8790/health')"]

volumes:
  postgres:
  s3:
  server:
