# Runs sandgate, Prometheus, Grafana, and a sandbox whose only way out is sandgate.
# See docs/deploy/docker.md.
#
#   docker compose up -d --build    # Grafana is then at http://localhost:3000

services:
  sandgate:
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    image: sandgate
    command: [serve, --policy, /etc/sandgate/policy]
    environment:
      # This address is on the `outside` network, so the sandbox cannot reach the admin API.
      SANDGATE_ADMIN: 172.30.77.2:9128
    volumes:
      # Mount the folder and not the file. A mounted file keeps its old content when an editor
      # replaces it by a rename.
      - ./policy:/etc/sandgate/policy:ro
    networks:
      sandboxes:
      outside: {ipv4_address: 172.30.77.2}
    init: true # This reaps the child processes that git leaves behind when it times out.
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 35s

  sandbox:
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile, target: sandbox}
    image: sandgate-sandbox
    command: [sleep, infinity]
    environment:
      http_proxy: &proxy http://sandgate:3128
      https_proxy: *proxy
      HTTP_PROXY: *proxy
      HTTPS_PROXY: *proxy
      HOME: /tmp
    networks: [sandboxes]
    # Before version 26, Docker forwards DNS queries even from an internal network. This stops that.
    dns: 127.0.0.1
    depends_on:
      sandgate: {condition: service_healthy}
    init: true
    read_only: true
    tmpfs: /tmp
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    cpus: 1
    mem_limit: 1g
    pids_limit: 256

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ../prometheus:/etc/prometheus:ro
    networks: [outside]

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/sandgate.json
    volumes:
      - ../grafana:/etc/grafana/provisioning:ro
      - ../../dashboards:/etc/dashboards:ro
    networks: [outside]
    ports: ["127.0.0.1:3000:3000"]

networks:
  sandboxes:
    internal: true
    driver_opts:
      # Without this, the host has an address on this network, and the sandbox can reach its
      # services.
      com.docker.network.bridge.inhibit_ipv4: "true"
  outside:
    ipam:
      config: [{subnet: 172.30.77.0/24, ip_range: 172.30.77.128/25}]
