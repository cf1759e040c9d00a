"""The session's only playback clock: which reply the caller is hearing, and how far it has got."""

from antiphon_server.session.judges import ReplyPlace
from antiphon_server.session.output.playback import Playback


class PlayoutClock:
    """Follows how far the caller has got in the replies.

    Replies play one after another, each chunk no sooner than it was sent.

    A transport's player moves the clock by its reports. With no player, time moves it.

    Turn-taking reads `remaining_ms` and `place`, which also count the caller's audio as time gone
    by, so that audio sent faster than real time gives the same turns. The history does not count
    it, because a burst of delayed audio does not make a word heard.
    """

    def __init__(self) -> None:
        self.has_player = False
        self._queue: list[Playback] = []
        """The replies with audio left to play."""
        self._last_played: Playback | None = None
        self._read_at_s = 0.0
        self._silent_ms = 0.0
        self._ahead_of_caller_ms = 0.0
        """Reply audio that the caller's audio has not yet passed over."""

    def add(self, playback: Playback, duration_ms: int, now_s: float) -> None:
        """More of a reply's audio has been sent."""
        self._ahead_of_caller_ms = self.remaining_ms(now_s) + duration_ms
        self._silent_ms = 0
        playback.sent_ms += duration_ms
        if duration_ms and playback not in self._queue:
            self._queue.append(playback)

    def pass_caller_audio(self, duration_ms: float) -> None:
        self._ahead_of_caller_ms = max(0, self._ahead_of_caller_ms - duration_ms)

    def move_to(self, playback: Playback, played_ms: int, now_s: float) -> None:
        """Move the clock to where a player reports that it has got."""
        if playback in self.queued(now_s):
            self._play(playback, max(0, played_ms - playback.position_ms))

    def skip_to(self, playback: Playback, now_s: float) -> None:
        """The client has played some of this reply, and so all that came before it."""
        if playback in self.queued(now_s) and not self.has_player:
            while self._queue[0] is not playback:
                self._play(self._queue[0], self._queue[0].sent_ms)

    def drop(self, playback: Playback, now_s: float) -> None:
        """Take what is left of a reply off the clock."""
        if playback in self.queued(now_s):
            self._queue.remove(playback)
            self.pass_caller_audio(playback.sent_ms - playback.position_ms)

    def queued(self, now_s: float) -> tuple[Playback, ...]:
        """The replies with audio left to play, in their order."""
        self._run_until(now_s)
        return tuple(self._queue)

    def silent_ms(self, now_s: float) -> float:
        """How long ago the last audio ran out."""
        self._run_until(now_s)
        return self._silent_ms

    def remaining_ms(self, now_s: float) -> int:
        unplayed_ms = sum(reply.sent_ms - reply.position_ms for reply in self.queued(now_s))
        return round(min(unplayed_ms, self._ahead_of_caller_ms))

    def place(self, now_s: float) -> ReplyPlace:
        """Where the caller is in the text. After the last reply, that is at its end."""
        remaining_ms, played, unplayed = self.remaining_ms(now_s), "", ""
        for reply in reversed(self._queue or [*filter(None, [self._last_played])]):
            played = reply.text_until(reply.sent_ms - remaining_ms)
            unplayed = f"{reply.speech.text[len(played) :]} {unplayed}"
            remaining_ms -= reply.sent_ms
            if remaining_ms <= 0:
                break
        return ReplyPlace(played, unplayed.rstrip())

    def _run_until(self, now_s: float) -> None:
        elapsed_ms, self._read_at_s = (now_s - self._read_at_s) * 1000, now_s
        while self._queue and elapsed_ms > 0 and not self.has_player:
            elapsed_ms -= self._play(self._queue[0], elapsed_ms)
        if not self._queue:
            self._silent_ms += elapsed_ms

    def _play(self, playback: Playback, duration_ms: float) -> float:
        """Move on in a reply. Returns how much of the duration the reply had audio for."""
        self._last_played = playback
        left_ms = playback.sent_ms - playback.position_ms
        if duration_ms < left_ms:
            playback.position_ms += duration_ms
            return duration_ms
        playback.position_ms = playback.sent_ms
        self._queue.remove(playback)
        return left_ms
