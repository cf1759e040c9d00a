# Adds a telephone line, and the example clinic, to any variant. See docs/phone.md.
#   docker compose -f docker/compose.cpu.yaml -f docker/compose.phone.yaml up
x-confined: &confined
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  read_only: true
  tmpfs: [/tmp]

services:
  antiphon:
    volumes: ["${AGENTS_FOLDER:-../examples/clinic}:/agents:ro"]
    environment:
      CLINIC_URL: http://clinic:8200/mcp

  clinic:
    <<: *confined
    build: {context: .., dockerfile: docker/Dockerfile.clinic}
    volumes: ["../examples/clinic:/clinic:ro"]

  asterisk:
    <<: *confined
    build: {context: .., dockerfile: docker/Dockerfile.asterisk}
    # SIP names addresses and ports inside its messages, and the trunk is known by its address.
    network_mode: host
    volumes: ["./asterisk:/config:ro"]
    environment:
      ANTIPHON_SERVER: ${PUBLISH_ADDRESS:-127.0.0.1}:${PUBLISH_PORT:-8000}
      ANTIPHON_API_KEY: ${PHONE_API_KEY:-${ANTIPHON_API_KEY}}
      # Set but empty, it sends calls to the webhook.
      PHONE_AGENT: ${PHONE_AGENT-clinic}
      PHONE_ADDRESS: ${PHONE_ADDRESS:-127.0.0.1}
      PHONE_PORT: ${PHONE_PORT:-5060}
      PHONE_PUBLIC_ADDRESS:
      SOFTPHONE_PASSWORD: ${SOFTPHONE_PASSWORD:?set one in docker/.env, as docs/phone.md shows}
      DESK_PASSWORD:
      TRUNK_HOST:
      TRUNK_ADDRESSES:
      TRUNK_USER:
      TRUNK_PASSWORD:
      TRUNK_REGISTER:
