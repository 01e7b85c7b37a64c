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
        - --policy=/etc/sandgate/policy
        - --listen=127.0.0.1:3128
        - --transparent=[::]:3129
        - --dns=[::]:3153
        - --admin=[::]:9128
        - --drain=5s
        - --linger=45s # until one last scrape has its denials
      env:
        - name: SANDGATE_SANDBOX
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
      ports:
        - {name: sandgate-admin, containerPort: 9128}
      startupProbe:
        exec: {command: [sandgate, health]}
        periodSeconds: 1
        failureThreshold: 60
      resources:
        requests: {cpu: 50m, memory: 32Mi}
        limits: {memory: 256Mi}
      securityContext:
        runAsUser: 65532 # the one user whose traffic is not redirected
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: policy, mountPath: /etc/sandgate/policy, readOnly: true}

  containers:
    - name: sandbox
      image: sandgate-sandbox
      command: [curl, -sS, "https://example.com/"]
      securityContext:
        # All three keep it from passing for the proxy's user. Leave none out.
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

  volumes:
    - name: policy
      configMap: {name: sandgate-policy}
