{{- define "sandgate.name" -}}
{{- ternary .Release.Name (printf "%s-sandgate" .Release.Name) (contains "sandgate" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "sandgate.selector" -}}
app.kubernetes.io/name: sandgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sandgate.labels" -}}
{{ include "sandgate.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "sandgate.metadata" -}}
name: {{ include "sandgate.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "sandgate.labels" . | nindent 2 }}
{{- end }}

{{/* The variable in which the pods of this namespace find the Service's address. */}}
{{- define "sandgate.hostVariable" -}}
{{ include "sandgate.name" . | upper | replace "-" "_" }}_SERVICE_HOST
{{- end }}

{{- define "sandgate.pod" -}}
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "sandgate.container" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
