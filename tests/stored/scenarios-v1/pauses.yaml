version: 1
description: >
  Silence makes no turn, and a pause ends one. A breath between sentences does not.
session:
  type: transcription
  audio:
    input:
      turn_detection: {type: server_vad, silence_duration_ms: 800}
steps:
  - pause: 10s
  - say: ../five_words.wav
  - pause: 1200ms
  - expect_transcript:
      text: Please open the kitchen window.
      on_simulator: {min_words: 3}
  - say: ../capital.wav
  - pause: 200ms
  - say: ../germany.wav
  - pause: 1200ms
  - expect_transcript:
      text: What is the capital of France? And what about Germany?
      on_simulator: {min_words: 7}
