# Usage: promtool test rules alerts.test.yml
# The series are healthy for four hours, in which no alert may fire. Then every alert must fire.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="eyepoint"}', values: 1x240 0x59 }
      - { series: 'eyepoint_requests_total{status="200"}', values: 0+100x300 }
      - { series: 'eyepoint_requests_total{status="429"}', values: 0+1x240 260+20x59 }
      - { series: 'eyepoint_images_total{outcome="face"}', values: 0+100x240 24010+10x59 }
      - { series: 'eyepoint_images_total{outcome="no_face"}', values: 0+10x240 2490+90x59 }
      - { series: 'eyepoint_images_total{outcome="failed"}', values: 0x240 5+5x59 }
      - { series: 'eyepoint_stage_duration_seconds_bucket{stage="total",le="0.5"}', values: 0+100x240 24050+50x59 }
      - { series: 'eyepoint_stage_duration_seconds_bucket{stage="total",le="1"}', values: 0+100x300 }
      - { series: 'eyepoint_stage_duration_seconds_bucket{stage="total",le="+Inf"}', values: 0+100x300 }
      - { series: 'eyepoint_eye_confidence_count{method="net"}', values: 0+100x300 }
      - { series: 'eyepoint_eye_confidence_sum{method="net"}', values: 0+95x240 22860+60x59 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 4h, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4h55m
        exp_samples:
          - { labels: '{alertname="EyepointDown"}', value: 1 }
          - { labels: '{alertname="EyepointFailing"}', value: 1 }
          - { labels: '{alertname="EyepointOverloaded"}', value: 1 }
          - { labels: '{alertname="EyepointSlow"}', value: 1 }
          - { labels: '{alertname="EyepointFindsFewFaces"}', value: 1 }
          - { labels: '{alertname="EyepointConfidenceDrift"}', value: 1 }
