apiVersion: 1
providers:
  - name: eyepoint
    type: file
    options: { path: /etc/grafana/eyepoint.json }
