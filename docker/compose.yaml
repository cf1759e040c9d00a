# A talking server on one GPU: Voxtral listens, a second vLLM thinks, and Kokoro speaks.
# Their entry point shares out the memory of any card of 24 GB or more.
name: antiphon

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile

services:
  antiphon:
    extends: {file: common.yaml, service: antiphon-gpu}
    build: *build
    entrypoint: [python3, -m, antiphon_server.setup.split_gpu, antiphon]
    command: [serve]
    depends_on:
      chat: {condition: service_healthy}
    environment:
      ANTIPHON_ENGINE: voxtral
      ANTIPHON_LLM_URL: http://chat:8000/v1
      VOXTRAL_KV_BYTES:

  chat:
    extends: {file: common.yaml, service: gpu}
    build: *build
    environment:
      CHAT_KV_BYTES:
      CHAT_MAX_NUM_SEQS:
    entrypoint: [python3, -m, antiphon_server.setup.split_gpu, vllm, serve]
    command:
      - ${CHAT_MODEL:-Qwen/Qwen3-4B-Instruct-2507-FP8}
      - --host=0.0.0.0
      - --port=8000
      - --max-model-len=${CHAT_MAX_MODEL_LEN:-8192}
      - --max-num-batched-tokens=2048
      # Antiphon marks the requests that no caller waits for.
      - --scheduling-policy=priority
      # Or a new reply waits for a step that is already queued, and the other models for the GPU.
      - --no-async-scheduling
      - --enable-auto-tool-choice
      - --tool-call-parser=${CHAT_TOOL_PARSER:-hermes}

volumes:
  data:
  records:
