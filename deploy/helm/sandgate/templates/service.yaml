apiVersion: v1
kind: Service
metadata:
  {{- include "sandgate.metadata" . | nindent 2 }}
spec:
  {{- with .Values.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector:
    {{- include "sandgate.selector" . | nindent 4 }}
  ports:
    - {name: proxy, port: 3128, targetPort: proxy}
    - {name: admin, port: 9128, targetPort: admin}
