"""A prompt for short speech over a reply. Without it, Whisper spells a hum as the nearest words."""

from antiphon_engine.audio.vad import FRAME_MS
from antiphon_engine.contract.engine import Turn

# The objections are here so that it does not lean towards backchannels alone.
_PROMPT = "Mm-hmm. Uh-huh. Yeah. No. Wait. Okay. What? Um-hum."
# Longer speech is no backchannel, and the prompt would cost it some accuracy.
_LONGEST_FRAMES = 736 // FRAME_MS


def backchannel_prompt(turn: Turn, voiced_frames: int) -> str:
    """The backchannels and then the turn's own prompt, if it may be one in English."""
    is_english = (turn.language or turn.memory.language or "en").lower().startswith("en")
    if turn.expects_backchannel and is_english and voiced_frames <= _LONGEST_FRAMES:
        return f"{_PROMPT} {turn.prompt or ''}".rstrip()
    return ""
