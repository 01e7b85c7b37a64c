# One sandbox with sandgate beside it. See docs/deploy/sidecar.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sandgate-policy
data:
  policy.yaml: |
    allow:
      - example.com
---
apiVersion: v1
kind: Pod
metadata:
  name: sandbox
  labels: {sandgate/sidecar: "true"}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: 60
  dnsConfig:
    options: [{name: ndots, value: "1"}] # or each name is first tried under every search domain
  securityContext:
    runAsNonRoot: true
    # A container that names no user, such as one from `kubectl debug`, gets this one. Otherwise it
    # would get its image's user, which is often 65532, and would not be redirected.
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile: {type: RuntimeDefault}

  initContainers:
    # Your own init containers go after these two, or they run unconfined.
    - name: redirect
      image: sandgate
      command: [nft, -f, /usr/share/sandgate/sidecar.nft]
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL], add: [NET_ADMIN]}

    - name: sandgate
      image: sandgate
      restartPolicy: Always # a native sidecar: it starts before the sandbox, and stops after it
      args:
        - serve
        - --sidecar # not ready until its probes have passed through the rules above
        - --policy=/etc/sandgate/policy
        - --listen=127.0.0.1:3128
        - --transparent=[::]:3129
        - --dns=[::]:3153
        - --admin=[::]:9128
        - --drain=5s
        - --max-connections=1024 # what the memory limit holds: 64 MiB, and 192 KiB for each
      env:
        - name: SANDGATE_SANDBOX
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        # Set only once monitoring/podmonitor.yaml is applied, since nothing scrapes the pod before.
        - name: SANDGATE_LINGER
          valueFrom: {configMapKeyRef: {name: sandgate-monitoring, key: linger, optional: true}}
      ports:
        - {name: sandgate-admin, containerPort: 9128}
      startupProbe:
        exec: {command: [sandgate, health]}
        periodSeconds: 1
        timeoutSeconds: 5
        failureThreshold: 60
      readinessProbe:
        httpGet: {path: /readyz, port: 9128}
        periodSeconds: 5
        timeoutSeconds: 5
      resources:
        requests: {cpu: 50m, memory: 32Mi}
        limits: {memory: 256Mi}
      securityContext:
        runAsUser: 65532 # the one user whose traffic is not redirected
        runAsGroup: 65532
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: policy, mountPath: /etc/sandgate/policy, readOnly: true}
        - {name: state, mountPath: /var/lib/sandgate}

  containers:
    - name: sandbox
      image: sandgate-sandbox
      command: [curl, -sS, "https://example.com/"]
      securityContext:
        # All three keep it from becoming the proxy's user. Leave none out.
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

  volumes:
    - name: policy
      configMap: {name: sandgate-policy}
    - name: state
      emptyDir: {} # CRI-O makes no volume for the image's VOLUME
