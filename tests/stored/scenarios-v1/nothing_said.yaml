version: 1
description: >
  An empty commit is refused, and a turn of silence gets no words and no reply. The session lives.
session:
  audio:
    input:
      turn_detection: null
steps:
  - commit
  - expect_event:
      type: error
      error: {code: input_audio_buffer_commit_empty}
  - pause: 2s
  - send: {type: input_audio_buffer.commit, response_create: true}
  - expect_transcript: ""
  - expect_listening
  - say: ../five_words.wav
  - commit
  - expect_transcript:
      text: Please open the kitchen window.
      on_simulator: {min_words: 3}
