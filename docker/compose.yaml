# GPU:  docker compose -f docker/compose.yaml --profile gpu up
# CPU:  docker compose -f docker/compose.yaml --profile cpu up
name: suffice

x-server: &server
  command: ["${MODEL:-HuggingFaceTB/SmolLM3-3B}", "--host", "0.0.0.0"]
  environment: [HF_TOKEN, VLLM_API_KEY]
  ports: ["127.0.0.1:8000:8000"]
  shm_size: 4g
  volumes: ["models:/home/suffice/.cache", "state:/home/suffice/.local/state"]
  networks:
    default:
      aliases: [suffice]

services:
  gpu:
    <<: *server
    profiles: [gpu]
    build: { context: .., dockerfile: docker/Dockerfile }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  cpu:
    <<: *server
    profiles: [cpu]
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: { BASE: "ubuntu:24.04", EXTRA: cpu }

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "series:/prometheus"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/suffice.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/suffice.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/suffice.json:ro

volumes:
  models:
  series:
  state:
