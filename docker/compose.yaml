# The daemon with Prometheus and Grafana, all on this machine's loopback address. docs/deploy.md has the commands.
name: tunerd

services:
  tunerd:
    image: tunerd
    build: {context: .., dockerfile: docker/Dockerfile}
    environment:
      TUNERD_TOKEN_FILE: /run/secrets/token
      TUNERD_ALLOW_PATH: /data
      HF_TOKEN:
    secrets: [token]
    volumes: ["state:/var/lib/tunerd", "${TUNERD_DATA:-./data}:/data:ro"]
    ports: ["127.0.0.1:50051:50051"]
    read_only: true
    tmpfs: ["/tmp:exec"]
    shm_size: 8g
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./chart/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tunerd.json
    volumes:
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/tunerd.yaml:ro
      - ./monitoring/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tunerd.yaml:ro
      - ./chart/files/dashboard.json:/etc/grafana/dashboards/tunerd.json:ro
      - ./chart/files/fleet.json:/etc/grafana/dashboards/tunerd-fleet.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

secrets:
  token: {file: ./token}

volumes:
  state:
  prometheus:
