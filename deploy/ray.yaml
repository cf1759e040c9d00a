# Antiphon on Ray Serve, one replica for each GPU: `serve run deploy/ray.yaml`.
# Export ANTIPHON_API_KEY on every node before `ray start`. Ray shows this file's values to anyone
# who can reach its dashboard, so keys do not belong here. See docs/deploy.md.

proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000

# Proxies and replicas inherit these. They apply only when Serve starts.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: antiphon_server.ray_serve.gateway.install
      # Nothing here blocks the event loop, so a second thread would only add a hop.
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"

applications:
  - name: antiphon
    route_prefix: /
    import_path: antiphon_server.ray_serve.replica:build
    args:
      restart_s: 180
      linger_s: 600
    runtime_env:
      # Any flag of `antiphon serve` but --host and --port, as ANTIPHON_<NAME>.
      env_vars:
        ANTIPHON_ENGINE: voxtral
        # For a GPU that holds over 128 callers, one for each 64. Raise num_cpus to this plus three.
        # ANTIPHON_WORKERS: "8"
        # ANTIPHON_LLM_URL: http://chat.internal:8001/v1
        # ANTIPHON_TTS_URL: http://speech.internal:8002/v1
    deployments:
      - name: Antiphon
        ray_actor_options:
          num_gpus: 1
          num_cpus: 4
        # Out of reach on purpose. The replica does its own admission, and a resume must get in
        # even when it is full.
        max_ongoing_requests: 100000
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          # Open sessions for each replica. Set it to about 70% of what one holds (`max_sessions`
          # in /v1/models), since a new replica takes minutes to load.
          target_ongoing_requests: 70
          upscale_delay_s: 10
          downscale_delay_s: 600
        request_router_config:
          request_router_class: antiphon_server.ray_serve.router.SessionRouter
          request_routing_stats_period_s: 1
        health_check_period_s: 5
        # linger_s, plus ANTIPHON_DRAIN_TIMEOUT, plus time to close.
        graceful_shutdown_timeout_s: 660
