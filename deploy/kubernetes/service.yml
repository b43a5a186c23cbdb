apiVersion: v1
kind: Service
metadata:
  name: eyepoint
spec:
  selector: { app: eyepoint }
  ports:
    - { name: http, port: 8000, targetPort: http }
