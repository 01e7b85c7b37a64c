# A pod with one sandbox, and sandgate as its sidecar. See docs/deploy/sidecar.md.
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
    # With the default of 5, most names are first looked up under every search domain.
    options: [{name: ndots, value: "1"}]
  securityContext:
    runAsNonRoot: true
    # A container that names no user, such as one from `kubectl debug`, gets this one. Otherwise it
    # would get its image's user, which is often 65532, and would not be redirected.
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile: {type: RuntimeDefault}

  initContainers:
    # Put your own init containers after these two. One that comes before them runs unconfined.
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
      # This makes the proxy a native sidecar, which starts before the sandbox and stops after it.
      restartPolicy: Always
      args:
        - serve
        # The proxy stays unready until its self-test passes through the firewall loaded above.
        - --sidecar
        - --policy=/etc/sandgate/policy
        - --listen=127.0.0.1:3128
        - --transparent=[::]:3129
        - --dns=[::]:3153
        - --admin=[::]:9128
        - --drain=5s
        # Change this together with the memory limit: allow 64 MiB, plus 192 KiB for each
        # connection.
        - --max-connections=1024
      env:
        - name: SANDGATE_SANDBOX
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        # This is set only if monitoring/podmonitor.yaml is applied. Otherwise there is no scrape to
        # wait for.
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
        runAsUser: 65532 # The firewall redirects the traffic of every user except this one.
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
        # Keep all three settings. They stop the sandbox from becoming the proxy's user, whose
        # traffic bypasses the firewall.
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

  volumes:
    - name: policy
      configMap: {name: sandgate-policy}
    - name: state
      emptyDir: {} # This is needed because CRI-O ignores the image's VOLUME.
