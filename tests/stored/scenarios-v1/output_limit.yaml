version: 1
description: >
  A reply that reaches its limit is incomplete, not failed. What it has is spoken, and the limit
  does not carry over to the next reply.
session:
  audio:
    input:
      turn_detection: null
steps:
  - say: ../story.wav
  - commit
  - respond: {max_output_tokens: 4}
  - expect_transcript:
      contains: story about a dragon
      on_simulator: {min_words: 3}
  - expect_speaking
  - expect_reply:
      status: incomplete
      output_tokens: 4
  - play: all

  # Without the history, because a small model would copy its own cut-off reply.
  - respond:
      input:
        - type: message
          role: user
          content: [{type: input_text, text: "What is the capital of France?"}]
  - expect_reply:
      contains: France
      min_words: 5
