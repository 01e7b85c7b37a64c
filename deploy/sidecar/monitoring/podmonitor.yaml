# This file is for clusters that have the Prometheus operator. Apply it before the pods start.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sandgate-sidecar
spec:
  selector:
    matchLabels: {sandgate/sidecar: "true"}
  podMetricsEndpoints:
    - {port: sandgate-admin, interval: 10s}
---
# After its sandbox ends, a sidecar waits up to this long for one last scrape to collect its
# denials.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sandgate-monitoring
data:
  linger: 45s
