# One replica for each GPU, behind a cache-aware router on 127.0.0.1:8000.
# For more GPUs, add a service and its URL.
x-replica: &replica
  build: .
  image: reins
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    REINS_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
    REINS_SERVED_MODEL_NAME: ${MODEL_NAME:-local}
    REINS_ALLOW_NO_API_KEY: "1" # replicas publish no port
    REINS_GRACE_PERIOD: "25"
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/models
    - kernels:/kernels

services:
  gpu0:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]
  gpu1:
    <<: *replica
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]
  router:
    build:
      dockerfile_inline: |
        FROM python:3.12.12-slim-bookworm
        RUN pip install --no-cache-dir smg==1.13.0
        USER 1000
    command: >-
      smg launch --host 0.0.0.0 --port 8000 --policy cache_aware --disable-tokenizer-autoload
      --worker-urls http://gpu0:8000 http://gpu1:8000
    restart: unless-stopped
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      gpu0: { condition: service_healthy }
      gpu1: { condition: service_healthy }

volumes:
  models:
  kernels:
