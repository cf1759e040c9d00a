# A talking server with no GPU: Whisper, SmolLM2 and Piper.
name: antiphon

services:
  antiphon:
    extends: {file: common.yaml, service: antiphon}
    image: antiphon-cpu
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile.cpu
    environment:
      ANTIPHON_ENGINE: local

volumes:
  data:
  records:
