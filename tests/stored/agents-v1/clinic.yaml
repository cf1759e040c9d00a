version: 1
description: Books appointments at the clinic.
keys: [default, website]
variables:
  clinic: Riverside Clinic
  caller_number: 007
greeting: Hello, this is {{clinic}}.
pronunciations:
  Nguyen: win
session:
  instructions: |
    You book appointments at {{ clinic }}.
    The caller's number is {{caller_number}}.
  max_output_tokens: 200
  audio:
    input:
      transcription:
        keywords: [Nguyen]
      turn_detection:
        type: server_vad
        silence_duration_ms: 700
    output:
      voice: marin
  tools:
    - type: function
      name: show_map
      description: Shows the way to the clinic on the caller's screen.
      parameters:
        type: object
        properties:
          floor: {type: integer}
