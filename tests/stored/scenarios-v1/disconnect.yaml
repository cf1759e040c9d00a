version: 1
description: >
  The connection drops in mid-word, and again in mid-reply. The session resumes, and no audio is
  lost or doubled in either direction.
session:
  instructions: Answer in one short sentence.
  audio:
    input:
      turn_detection: null
steps:
  - say: {file: ../capital.wav, to: 900ms}
  - disconnect: 200ms
  - say: {file: ../capital.wav, from: 900ms}
  - commit
  - respond
  - expect_transcript:
      text: What is the capital of France?
      on_simulator: {min_words: 3}
  - expect_speaking
  - disconnect
  - expect_reply:
      contains: Paris
      on_simulator: {contains: You said}
  - play: all
