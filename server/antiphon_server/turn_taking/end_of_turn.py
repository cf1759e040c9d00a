"""Endpointing: how much silence ends a turn, under `server_vad` and `semantic_vad`."""

from dataclasses import replace

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm
from antiphon_engine.audio.vad import FRAME_MS
from antiphon_engine.contract.engine import EngineInfo
from antiphon_server.session.judges import Sound, Waits
from antiphon_server.session.settings import AudioInput, Eagerness, SemanticVad, ServerVad
from antiphon_server.turn_taking.cadence import Cadence
from antiphon_server.turn_taking.near_field import NearField
from antiphon_server.turn_taking.sentence import last_question, sounds_finished

_PAUSE_MS = 192
# Silence that ends a turn, in ms: after a finished sentence, and after an unfinished one.
SEMANTIC_WAITS_MS: dict[Eagerness, tuple[int, int]] = {
    "high": (256, 1000),
    "medium": (384, 2000),
    "auto": (384, 2000),
    "low": (480, 4000),
}
# The one wait for a recogniser that gives no drafts to judge.
_FIXED_WAITS_MS: dict[Eagerness, int] = {"high": 500, "medium": 800, "auto": 800, "low": 1600}
# A model that always encodes a 30 s window gets a file's short turns merged. A merged turn ends at
# its first pause after this long, or sooner at this much silence.
_MERGED_SAMPLES = 22 * LISTEN_RATE_HZ
_MERGED_WAIT_MS = 2000


class Endpointer:
    """An `EndOfTurnJudge` that goes by silence, a draft's last words and the voice's cadence."""

    def __init__(self, engine: EngineInfo) -> None:
        self._engine = engine
        self._cadence = Cadence()
        self._near_field: NearField | None = None
        self.configure(AudioInput())

    def configure(self, settings: AudioInput) -> None:
        mode, hints = settings.turn_detection or ServerVad(), settings.transcription
        if isinstance(mode, ServerVad):
            finished_ms = unfinished_ms = mode.silence_duration_ms
        elif self._engine.gives_drafts:
            finished_ms, unfinished_ms = SEMANTIC_WAITS_MS[mode.eagerness]
        else:
            finished_ms = unfinished_ms = _FIXED_WAITS_MS[mode.eagerness]
        self._waits = Waits(min(_PAUSE_MS, max(finished_ms, FRAME_MS)), finished_ms, unfinished_ms)
        self._heeds_cadence = isinstance(mode, SemanticVad) and mode.eagerness != "high"
        self._merges_short_turns = bool(hints and hints.from_file and self._engine.reads_windows)
        self._near_field = (self._near_field or NearField()) if settings.is_near_field else None

    def restart(self) -> None:
        self._cadence = Cadence()

    def screen(self, frame: Pcm, sound: Sound) -> Sound:
        is_voiced = sound is not Sound.SILENCE
        if self._near_field and self._near_field.is_background(frame, is_voiced=is_voiced):
            return Sound.BACKGROUND
        return sound

    def hear(self, frame: Pcm) -> None:
        if self._near_field:
            self._near_field.learn()
        if self._heeds_cadence:
            self._cadence.hear(frame)

    def waits(self, turn_samples: int) -> Waits:
        waits = self._waits
        if not self._merges_short_turns:
            return waits
        is_full = turn_samples >= _MERGED_SAMPLES
        wait_ms = 0 if is_full else max(waits.unfinished_ms, _MERGED_WAIT_MS)
        # Merging waits longer than the client asked, which must not move the turn's end.
        trailing_ms = waits.unfinished_ms
        return replace(waits, finished_ms=wait_ms, unfinished_ms=wait_ms, trailing_ms=trailing_ms)

    def sounds_finished(self, draft: str, last_reply: str) -> bool:
        is_level = self._heeds_cadence and self._cadence.ends_without_falling
        return sounds_finished(draft, last_question(last_reply), ends_without_falling=is_level)
