apiVersion: 1
providers:
  - name: sandgate
    folder: sandgate
    type: file
    options: {path: /etc/dashboards}
