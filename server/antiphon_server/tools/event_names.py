"""The long event types that the commands built on the client look for."""

SPEECH_STOPPED = "input_audio_buffer.speech_stopped"
COMMITTED = "input_audio_buffer.committed"
TRANSCRIPT_DELTA = "conversation.item.input_audio_transcription.delta"
TRANSCRIPT_DONE = "conversation.item.input_audio_transcription.completed"
TRANSCRIPT_FAILED = "conversation.item.input_audio_transcription.failed"
REPLY_AUDIO = "response.output_audio.delta"
REPLY_TEXT = ("response.output_audio_transcript.delta", "response.output_text.delta")
