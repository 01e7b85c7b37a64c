# A pod that is labelled as a sandbox, and tests that it is confined.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "sandgate.name" . }}-verify
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.networkPolicy.sandboxLabels }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "sandgate.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: verify
      {{- include "sandgate.container" . | nindent 6 }}
      command: [sh, -ec]
      args:
        - |
          host=${{ include "sandgate.hostVariable" . }}
          case $host in *:*) host=[$host] ;; esac
          {{- if .Values.tokens.secret }}
          login=test:`sandgate token --key-file /tokens/{{ first .Values.tokens.keys }} --profile {{ .Values.test.profile }} --sandbox helm-test --ttl 5m`@
          {{- end }}
          https_proxy=http://$login$host:3128 exec sandgate verify --canary {{ .Values.test.canary | default "$host:9128" | quote }}
  {{- with .Values.tokens.secret }}
      volumeMounts:
        - {name: tokens, mountPath: /tokens, readOnly: true}
  volumes:
    - name: tokens
      secret: {secretName: {{ . }}, defaultMode: 0440}
  {{- end }}
