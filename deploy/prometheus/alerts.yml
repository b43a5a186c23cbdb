groups:
  - name: eyepoint
    rules:
      - alert: EyepointDown
        expr: up{job="eyepoint"} == 0
        for: 1m
        annotations: { summary: The service does not answer scrapes. }
      - alert: EyepointFailing
        expr: |
          sum(rate(eyepoint_images_total{outcome="failed"}[5m])) / sum(rate(eyepoint_images_total[5m])) > 0.01
          or sum(rate(eyepoint_requests_total{status=~"5.."}[5m])) / sum(rate(eyepoint_requests_total[5m])) > 0.01
        for: 5m
        annotations: { summary: Over 1% of images or requests fail by the service's own fault. }
      - alert: EyepointOverloaded
        expr: sum(rate(eyepoint_requests_total{status="429"}[5m])) / sum(rate(eyepoint_requests_total[5m])) > 0.05
        for: 5m
        annotations: { summary: Over 5% of requests meet a full queue. Add replicas. }
      - alert: EyepointSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(eyepoint_stage_duration_seconds_bucket{stage="total"}[5m]))) > 0.5
        for: 10m
        annotations: { summary: One image in twenty takes over half a second. }
      - alert: EyepointFindsFewFaces
        expr: |
          sum(increase(eyepoint_images_total{outcome="no_face"}[15m]))
          / (sum(increase(eyepoint_images_total{outcome=~"face|no_face"}[15m])) > 50) > 0.5
        for: 15m
        annotations: { summary: Most images show no face. }
      - alert: EyepointConfidenceDrift
        expr: |
          sum by (method) (increase(eyepoint_eye_confidence_sum[1d])) / sum by (method) (increase(eyepoint_eye_confidence_count[1d]))
          - sum by (method) (increase(eyepoint_eye_confidence_sum[30m])) / (sum by (method) (increase(eyepoint_eye_confidence_count[30m])) > 100)
          > 0.1
        for: 15m
        annotations: { summary: Eye confidence is well under that of the last day. }
