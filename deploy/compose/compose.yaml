# A sandbox whose only way out is sandgate, with Prometheus and Grafana. See docs/deploy/docker.md.
#
#   docker compose up -d --build    # then http://localhost:3000

services:
  sandgate:
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    image: sandgate
    command: [serve, --policy, /etc/sandgate/policy]
    environment:
      SANDGATE_ADMIN: 172.30.77.2:9128 # on the network that the sandbox is not on
    volumes:
      - ./policy:/etc/sandgate/policy:ro # the folder, since a mounted file misses an editor's rename
    networks:
      sandboxes:
      outside: {ipv4_address: 172.30.77.2}
    init: true # reaps the helpers of a git that has timed out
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
    dns: 127.0.0.1 # before version 26, Docker passes queries on even from an internal network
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
      com.docker.network.bridge.inhibit_ipv4: "true" # or the host's own services would be on it
  outside:
    ipam:
      config: [{subnet: 172.30.77.0/24, ip_range: 172.30.77.128/25}]
