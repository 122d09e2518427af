# PostgreSQL, a Ray head, worker nodes and the service. `make .env` writes the three secrets.
#
#   docker compose up --build --scale worker=4

name: trainshed

x-ray-token: &ray-token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run `make .env` first}

x-trainshed: &trainshed
  image: trainshed
  pull_policy: never
  init: true
  restart: unless-stopped
  environment: *ray-token
  shm_size: 2gb
  # Running jobs get a minute to checkpoint.
  stop_grace_period: 90s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: trainshed
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run `make .env` first}
    volumes: [postgres:/var/lib/postgresql/data]
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=trainshed]
      interval: 3s
      retries: 20

  ray-head:
    <<: *trainshed
    # The others use this image. Several builds of one tag would race to store it.
    build: .
    pull_policy: build
    command: [trainshed, node, --head, --cpus, "0"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('ray-head', 6379), 3)"]
      interval: 3s
      retries: 20

  worker:
    <<: *trainshed
    command: [trainshed, node, --ray-address, "ray-head:6379"]
    # Ranks on one node share their gradients in memory, as loader processes do their batches.
    shm_size: ${WORKER_SHM_SIZE:-8gb}
    cpus: ${WORKER_CPUS:-2}
    deploy:
      replicas: 2
    depends_on:
      ray-head: {condition: service_healthy}
    healthcheck:
      test: [CMD-SHELL, "grep --quiet --no-messages '^raylet$$' /proc/[0-9]*/comm"]
      interval: 10s
      retries: 6

  service:
    <<: *trainshed
    command: [trainshed, serve, --host, 0.0.0.0, --ray-address, "ray-head:6379"]
    environment:
      <<: *ray-token
      TRAINSHED_TOKEN: ${TRAINSHED_TOKEN:?run `make .env` first}
      TRAINSHED_READ_TOKEN: ${TRAINSHED_READ_TOKEN:-}
      TRAINSHED_DATABASE_URL: postgresql://trainshed:${POSTGRES_PASSWORD}@postgres/trainshed
    ports: ["${TRAINSHED_PUBLISH:-127.0.0.1:8642}:8642"]
    volumes: [home:/home/trainshed/.trainshed]
    # Only the service is on the database's network.
    networks: [default, database]
    depends_on:
      postgres: {condition: service_healthy}
      ray-head: {condition: service_healthy}
      # Compose stops in the reverse order, so the workers stay until their jobs have checkpointed.
      worker: {condition: service_started, required: false}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8642/healthz')"]
      interval: 10s
      retries: 6

networks:
  database:
    internal: true

volumes:
  postgres:
  home:
