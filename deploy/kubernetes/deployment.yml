apiVersion: apps/v1
kind: Deployment
metadata:
  name: eyepoint
spec:
  selector:
    matchLabels: { app: eyepoint }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: eyepoint }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      automountServiceAccountToken: false
      # Otherwise Kubernetes sets EYEPOINT_PORT to a URL, because the Service is named eyepoint.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: eyepoint
          image: eyepoint:0.2.0 # Push the Dockerfile's image to your registry, and name it here.
          ports:
            - { name: http, containerPort: 8000 }
          envFrom:
            - secretRef: { name: eyepoint, optional: true }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { cpu: "2", memory: 4Gi }
          startupProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          lifecycle:
            preStop: # Keep serving until the Service has stopped routing requests to this pod.
              exec: { command: [sleep, "5"] }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
