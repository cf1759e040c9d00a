# What the variants share. Run compose.yaml, compose.minicpm.yaml or compose.cpu.yaml.
services:
  base:
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes: ["data:/data"]
    environment:
      HF_TOKEN:
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - from urllib import request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:8000/health", timeout=8)
      interval: 10s
      timeout: 10s
      retries: 3
      # A first start downloads and compiles. The first success ends this period.
      start_period: 2h

  antiphon:
    extends: base
    ports:
      - ${PUBLISH_ADDRESS:-127.0.0.1}:${PUBLISH_PORT:-8000}:8000
      # One for each process, whose WebRTC calls share it: Docker runs a proxy for each published
      # port. The numbers must match, because the answer to an offer names them.
      - ${PUBLISH_ADDRESS:-127.0.0.1}:${ANTIPHON_WEBRTC_PORTS:-8100-8131}:${ANTIPHON_WEBRTC_PORTS:-8100-8131}/udp
    # The folder and not its files, because most editors replace a file when they save it.
    volumes:
      - ${AGENTS_FOLDER:-./agents}:/agents:ro
      # Empty unless .env sets ANTIPHON_RECORD.
      - records:/records
    # Any other ANTIPHON_<FLAG> in .env reaches the server too.
    env_file:
      - path: .env
        required: false
    environment:
      ANTIPHON_API_KEY: ${ANTIPHON_API_KEY:?copy docker/.env.example to docker/.env and set a key}
      ANTIPHON_AGENTS: /agents
      ANTIPHON_WEBRTC_PORTS: ${ANTIPHON_WEBRTC_PORTS:-8100-8131}
      ANTIPHON_WEBRTC_ADDRESS: ${ANTIPHON_WEBRTC_ADDRESS:-127.0.0.1}
    # Turns get 20 s to finish (ANTIPHON_DRAIN_TIMEOUT), and then sockets and the engine close.
    stop_grace_period: 60s

  gpu:
    extends: base
    shm_size: 8gb
    stop_grace_period: 30s
    deploy: &gpu
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU_ID:-0}"]
              capabilities: [gpu]

  antiphon-gpu:
    extends: antiphon
    shm_size: 2gb
    deploy: *gpu
