version: 1
description: The steps and fields of version 1 that the other files leave out.
timeout: 90s
steps:
  - type: 007 at 12:30
  - wait: 10ms
  - send: session.heartbeat
  - expect_event: session.heartbeat_ack
  - respond
  - expect_reply:
      contains: [You said, 007]
      lacks: Paris
  - play: 0.2s
  - expect_heard: You
