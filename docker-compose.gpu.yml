# One worker that has all of this machine's GPUs. It needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build

services:
  worker:
    image: trainshed-cuda
    build:
      context: .
      args: {TORCH_INDEX: ""}
    pull_policy: build
    # 0 is all the cores. Docker refuses a number above what the machine has.
    cpus: ${WORKER_CPUS:-0}
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
