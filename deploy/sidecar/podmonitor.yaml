# Has the Prometheus operator scrape the sidecars, more often than they linger.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sandgate-sidecar
spec:
  selector:
    matchLabels: {sandgate/sidecar: "true"}
  podMetricsEndpoints:
    - {port: sandgate-admin, interval: 10s}
