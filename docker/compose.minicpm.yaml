# Full duplex: MiniCPM-o 4.5 on vLLM-Omni, which takes one 80 GB GPU. Antiphon runs on the CPU.
name: antiphon

services:
  antiphon:
    extends: {file: common.yaml, service: antiphon}
    image: antiphon-cpu
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile.cpu
    depends_on:
      omni: {condition: service_healthy}
    environment:
      ANTIPHON_ENGINE: minicpm
      ANTIPHON_OMNI_URL: ws://omni:8000

  omni:
    extends: {file: common.yaml, service: gpu}
    build:
      context: ..
      dockerfile: docker/Dockerfile.omni
    # Its three stages pass audio to one another through shared memory.
    shm_size: 16gb
    command:
      - openbmb/MiniCPM-o-4_5
      - --omni
      - --trust-remote-code
      - --deploy-config=minicpmo_4_5.yaml
      - --host=0.0.0.0
      - --port=8000

volumes:
  data:
  records:
