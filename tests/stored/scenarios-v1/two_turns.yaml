version: 1
description: >
  Two committed turns, each answered and played to its end. The second holds nothing of the first.
session:
  instructions: You name the capitals of countries.
  audio:
    input:
      turn_detection: null
steps:
  - say: ../capital.wav
  - commit
  - respond
  - expect_transcript:
      text: What is the capital of France?
      on_simulator: {min_words: 3}
  - expect_reply:
      contains: Paris
      on_simulator: {contains: You said}
  - play: all
  - expect_heard:
      contains: Paris
      on_simulator: {contains: You said}

  - say: ../germany.wav
  - commit
  - respond
  - expect_transcript:
      text: And what about Germany?
      on_simulator: {min_words: 2}
  - expect_reply:
      contains: Berlin
      on_simulator: {contains: You said}
  - play: all
