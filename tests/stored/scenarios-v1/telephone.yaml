version: 1
description: A call in G.711 mu-law at 8 kHz, both ways.
session:
  instructions: Answer in one short sentence.
  audio:
    input:
      format: {type: audio/pcmu}
    output:
      format: {type: audio/pcmu}
steps:
  - say: ../capital.wav
  - pause: 1s
  - expect_transcript:
      contains: capital of France
      on_simulator: {min_words: 3}
  - expect_reply:
      contains: Paris
      on_simulator: {contains: You said}
  - play: all
