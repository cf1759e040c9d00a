"""Applies reports of playback and cuts, and tells the client and the engine what was heard."""

from antiphon_server.session import events
from antiphon_server.session.context import Context
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_ACKNOWLEDGEABLE_REPLIES
from antiphon_server.session.output.playback import Playback, PlaybackStage
from antiphon_server.session.output.reply import item_id_of


class PlaybackTracker:
    """Keeps the playback of recent replies, since a report may come long after its reply."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._clock = context.playout
        self._playbacks: dict[str, Playback] = {}

    @property
    def is_empty(self) -> bool:
        return not self._playbacks

    @property
    def player_is_busy(self) -> bool:
        """A transport has audio left to play, which ending the session would cut off."""
        return self._clock.has_player and bool(self._clock.queued(self._context.now_s))

    def knows(self, reply_id: str) -> bool:
        return reply_id in self._playbacks

    def track(self, playback: Playback) -> None:
        self._playbacks[playback.reply_id] = playback
        if len(self._playbacks) > MAX_ACKNOWLEDGEABLE_REPLIES:
            # A player's reports must still find a reply that it has yet to play.
            queued = self._clock.queued(self._context.now_s) if self._clock.has_player else ()
            oldest = next(old for old in self._playbacks.values() if old not in queued)
            del self._playbacks[oldest.reply_id]

    def on_played(self, reply_id: str, played_ms: int) -> None:
        """A player's report. One that comes after a cut is about audio that was never played."""
        playback = self._playbacks.get(reply_id)
        if playback is None or playback.is_over:
            return
        had_started = playback.position_ms > 0
        self._clock.move_to(playback, played_ms, self._context.now_s)
        if playback.position_ms and not had_started:
            self._context.emit(events.PlaybackStarted(reply_id))
        self._announce_progress(playback)

    def on_sent(self, playback: Playback) -> None:
        """The reply has ended by itself, so no more audio will come."""
        if playback.stage is PlaybackStage.SENDING:
            playback.stage = PlaybackStage.SENT
            if self._clock.has_player:
                self._announce_progress(playback)

    def cut(self, playback: Playback) -> None:
        """Stop a reply where the clock has got to."""
        if playback.is_over:
            return
        self._clock.drop(playback, self._context.now_s)
        playback.stage = PlaybackStage.CUT
        self._report_heard(playback)
        if not (self._clock.has_player and playback.sent_ms):
            return
        self._context.emit(events.OutputCleared(playback.reply_id))
        item_id = item_id_of(playback.reply_id)
        if not playback.is_truncated and self._context.conversation.find(item_id):
            playback.truncate(playback.heard_ms)
            self._context.emit(events.ItemTruncated(item_id, playback.committed_ms))

    def acknowledge(self, reply_id: str, played_ms: int, committed_ms: int) -> None:
        """A client's report, which decides what the history keeps."""
        playback = self._playbacks.get(reply_id)
        if playback is None:
            message = f"There is no recent response with id {reply_id!r}."
            raise Refused("playback_item_not_found", message, "response_id")
        playback.acknowledge(played_ms, committed_ms)
        if played_ms:
            self._clock.skip_to(playback, self._context.now_s)
        self._report_heard(playback)
        item_id = item_id_of(reply_id)
        item = self._context.conversation.find(item_id)
        settled = item is not None and item.status != "in_progress"
        self._context.emit(
            events.PlaybackAcknowledged(
                reply_id, item_id, playback.played_ms, playback.committed_ms, settled
            )
        )

    def truncate(self, playback: Playback, end_ms: int) -> None:
        """A client's last report, which also stops the reply's audio."""
        playback.truncate(end_ms)
        if end_ms:
            self._clock.skip_to(playback, self._context.now_s)
        if playback.is_over:
            self._report_heard(playback)
        else:
            self.cut(playback)

    def _announce_progress(self, playback: Playback) -> None:
        reply_id = playback.reply_id
        if text := playback.text_until(playback.position_ms, playback.announced_chars):
            playback.announced_chars += len(text)
            self._context.emit(events.WordsPlayed(reply_id, text))
        if playback.stage is PlaybackStage.SENT and playback.position_ms == playback.sent_ms:
            playback.stage = PlaybackStage.FINISHED
            if playback.sent_ms:
                self._context.emit(events.PlaybackFinished(reply_id))

    def _report_heard(self, playback: Playback) -> None:
        if playback.sent_ms:
            reply_id, heard_ms = playback.reply_id, playback.heard_ms
            samples = heard_ms * self._context.engine_info.output_rate_hz // 1000
            self._context.engine.heard(reply_id, samples)
            is_cut = playback.stage is PlaybackStage.CUT
            self._context.emit(events.ReplyHeard(reply_id, heard_ms, playback.heard_text(), is_cut))
