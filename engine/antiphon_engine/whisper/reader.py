"""What live and file segments share: from a stretch of audio to a clip, and from a pass to text."""

from dataclasses import replace
from typing import Protocol

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.contract.details import TranscriptDetails
from antiphon_engine.contract.engine import Turn
from antiphon_engine.onnx_kit.tokenizer import UNFINISHED_CHARACTER, Tokenizer
from antiphon_engine.whisper.backchannel_prompt import backchannel_prompt
from antiphon_engine.whisper.chinese_script import tidy
from antiphon_engine.whisper.model import Clip, Hypothesis
from antiphon_engine.whisper.speech_map import SpeechMap

HEARTBEAT_S = 1.0
_MIN_SPEECH_FRAMES = 2


class Passes(Protocol):
    async def __call__(self, clip: Clip, *, final: bool) -> Hypothesis: ...


class Reader:
    """One segment's audio and text. Places are samples from the segment's start."""

    def __init__(self, turn: Turn, tokenizer: Tokenizer, detector: VoiceDetector) -> None:
        self.turn = turn
        self.tokenizer = tokenizer
        self.speech = SpeechMap(detector)
        self.text = ""
        """What has been released."""

    def clip(self, start: int, end: int, language: str | None) -> Clip | None:
        """The audio to transcribe.

        None where there is no speech, since Whisper invents words for silence.
        """
        turn, speech = self.turn, self.speech
        if speech.voiced_frames(start, end) < _MIN_SPEECH_FRAMES:
            return None
        # Whisper's rule for noise also drops a caller's lone word, and the backchannel prompt
        # turns a cough into "uh-huh". So the voice detector says which of them applies.
        is_speech = not turn.from_file and speech.is_surely_speech(start, end)
        return Clip(
            speech.clip(start, end),
            language=language,
            remembered_language=turn.memory.language,
            prompt=turn.prompt or "",
            trial_prompt=backchannel_prompt(turn, speech.voiced_frames(0, end))
            if is_speech
            else "",
            may_be_noise=not is_speech,
            keywords=turn.keywords,
            temperature=turn.temperature,
        )

    def next_text(self, tokens: tuple[int, ...], language: str) -> str:
        text = self.tokenizer.decode(tokens).replace(UNFINISHED_CHARACTER, "")
        return tidy(text, self.text, language, self.turn)

    def settle(self, heard: Hypothesis, start: int, end: int) -> TranscriptDetails:
        """Take a stretch's final pass. Gives its details, and remembers its language."""
        turn, speech = self.turn, self.speech
        if not heard.tokens:
            return TranscriptDetails(gaps=speech.unread(start, end, ()), warnings=heard.warnings)
        if heard.is_language_sure:
            turn.memory.language = heard.language
        details = TranscriptDetails(languages=(heard.language,), warnings=heard.warnings)
        if not turn.from_file and not turn.wants_words:
            return details
        return replace(
            details,
            words=tuple(speech.place(heard.pieces if turn.wants_words else (), start, end)),
            avg_logprob=heard.avg_logprob,
            no_speech_prob=heard.no_speech_prob,
            gaps=speech.unread(start, end, heard.pieces) if heard.pieces else (),
        )
