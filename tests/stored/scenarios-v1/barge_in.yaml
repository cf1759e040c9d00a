version: 1
description: >
  The caller speaks over a long reply. It is cancelled, the history keeps only the words that were
  played, and the interruption is a turn of its own.
session:
  # The last two words make the simulator's reply long and slow.
  instructions: You are a storyteller who never stops. sim:words=1000 sim:token_ms=30
steps:
  - say: ../story.wav
  - pause: 1s
  - expect_transcript:
      contains: story about a dragon
      on_simulator: {min_words: 3}
  - expect_speaking
  - play: 1s

  - say: ../interrupt.wav
  - expect_reply:
      status: cancelled
  - expect_event:
      type: response.done
      response:
        status_details: {reason: turn_detected}
  - expect_heard:
      min_words: 1
      max_words: 6
  - pause: 1s
  - expect_transcript:
      contains: stop talking for a moment
      on_simulator: {min_words: 3}
  - expect_speaking
