{{- if or .Values.policy.git.url (not .Values.policy.existingConfigMap) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sandgate.metadata" . | nindent 2 }}
data:
  {{- if .Values.policy.git.url }}
  signers: {{ quote .Values.policy.git.signers }}
  {{- else if kindIs "string" .Values.policy.inline }}
  policy.yaml: {{ quote .Values.policy.inline }}
  {{- else }}
  policy.yaml: {{ toYaml .Values.policy.inline | quote }}
  {{- end }}
{{- end }}
