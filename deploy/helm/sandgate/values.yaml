image:
  # Build deploy/docker/Dockerfile, and push it where the cluster can pull it.
  repository: sandgate
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# The first of these that is set: git.url, existingConfigMap, inline.
policy:
  inline: |
    allow: []
  existingConfigMap: "" # each of its *.yaml keys is a file of the policy
  git:
    # Keep a password out of this value: use credentialsSecret, or $(NAME) with a variable in extraEnv.
    url: ""
    ref: HEAD
    path: .
    interval: 30s
    # A Secret with `username` and `password`, or with `ssh-privatekey` and `known_hosts`.
    credentialsSecret: ""
    # Public keys, SSH or armoured OpenPGP, one of which must have signed each commit.
    signers: ""

# A Secret whose keys sign tokens. With it, a client that no profile's `clients` holds needs one.
tokens:
  secret: ""
  keys: [current]

# The pods whose only way out is to be the proxy. It takes a network plugin that enforces this.
networkPolicy:
  enabled: true
  sandboxLabels: {sandgate/sandbox: "true"}
  sandboxNamespaces: [] # beside the release's own
  # Who may reach the admin port. A sandbox never may.
  adminFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

service:
  # Sandboxes have no DNS, so those in other namespaces need an address that is known.
  clusterIP: ""

replicas: 2 # without the autoscaler
autoscaling:
  enabled: true
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilization: 70
disruptionBudget:
  enabled: true
  maxUnavailable: 1

shutdown:
  delaySeconds: 5 # still accepting, while the Service learns that the pod is going
  drainSeconds: 30

resources:
  requests: {cpu: 250m, memory: 64Mi}
  limits: {memory: 512Mi}

# Maximum client connections for each replica. One sandbox may use half of them. By default this is
# what resources.limits.memory holds, at 192 KiB each after 64 MiB for the rest: 2,389 for 512Mi.
maxConnections: ""

# The volume that keeps the last good commit. This one outlasts a container, but not its pod.
stateVolume:
  emptyDir: {}

serviceMonitor: {enabled: false, interval: 15s, labels: {}}
prometheusRule: {enabled: false, labels: {}}
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

test:
  # An HTTP server, as ADDRESS:PORT, that a sandbox must not reach. By default, the admin port.
  canary: ""
  # A name that the cluster's name server resolves, and that a sandbox must not be able to resolve.
  canaryName: ""
  # Ports of the test pod's own node that it must not reach, such as the kubelet's 10250. A
  # NetworkPolicy does not close these: see docs/deploy/helm.md.
  portsOnNode: []
  profile: default # of the test's token, if tokens are on

extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
