name: eyepoint

x-hardened: &hardened
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: { driver: json-file, options: { max-size: 20m, max-file: "3" } }

services:
  eyepoint:
    <<: *hardened
    build: .
    image: eyepoint:0.2.0
    pull_policy: build
    read_only: true
    # The service starts one worker for each CPU. The default memory limit is sized for two.
    cpus: ${EYEPOINT_CPUS:-2}
    mem_limit: ${EYEPOINT_MEMORY:-4g}
    stop_grace_period: 60s
    ports: ["${EYEPOINT_PUBLISH_HOST:-127.0.0.1}:8000:8000"]
    environment: # Each variable is passed through if it is set in the shell or in .env.
      - EYEPOINT_API_KEY
      - EYEPOINT_BODY_TIMEOUT
      - EYEPOINT_CORS_ORIGINS
      - EYEPOINT_DEFAULT_METHOD
      - EYEPOINT_MAX_BATCH_BYTES
      - EYEPOINT_MAX_BATCH_IMAGES
      - EYEPOINT_MAX_IMAGE_BYTES
      - EYEPOINT_MAX_MESSAGE_BYTES
      - EYEPOINT_MAX_PIXELS
      - EYEPOINT_MAX_SEARCH_AREA
      - EYEPOINT_MAX_STREAMS
      - EYEPOINT_PIXEL_BUDGET
      - EYEPOINT_QUEUE_BYTES
      - EYEPOINT_QUEUE_REQUESTS
      - EYEPOINT_REQUEST_TIMEOUT
      - EYEPOINT_SHUTDOWN_GRACE
      - EYEPOINT_STREAM_IDLE_TIMEOUT
      - EYEPOINT_THREADS
      - EYEPOINT_WORKERS
      - EYEPOINT_WORKER_TIMEOUT

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.16.0
    ports: ["${EYEPOINT_PUBLISH_HOST:-127.0.0.1}:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *hardened
    image: grafana/grafana:13.3.2
    ports: ["${EYEPOINT_PUBLISH_HOST:-127.0.0.1}:3000:3000"]
    environment:
      # Grafana has no accounts or passwords. Anonymous users have read-only access.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      # By default, each of these features makes Grafana or the browser contact another host.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/eyepoint.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/eyepoint.yml:ro
      - ./deploy/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/eyepoint.yml:ro
      - ./deploy/grafana/eyepoint.json:/etc/grafana/eyepoint.json:ro

volumes:
  prometheus:
