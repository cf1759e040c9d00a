"""Assents that did not interrupt, held until the reply has played so that no client stops it."""

from dataclasses import dataclass

from antiphon_server.session import events
from antiphon_server.session.context import Context
from antiphon_server.session.conversation import ROOT
from antiphon_server.session.input.transcripts import Transcripts, TurnRecord
from antiphon_server.session.items import MessageItem
from antiphon_server.session.judges import ReplyPlace
from antiphon_server.session.output.replies import Replies


@dataclass(frozen=True, slots=True)
class Assent:
    turn: TurnRecord
    started: events.SpeechStarted
    stopped: events.SpeechStopped
    reply: MessageItem | None
    """The message that was playing when it began."""
    played: str
    """What had been played of that message."""


class HeldAssents:
    def __init__(self, context: Context, transcripts: Transcripts, replies: Replies) -> None:
        self._context = context
        self._transcripts = transcripts
        self._replies = replies
        self._held: list[Assent] = []

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, assent: Assent) -> None:
        self._held.append(assent)

    def deliver(self) -> bool:
        """Commit each as a turn. True if the conversation now ends in one that wants an answer."""
        held, self._held = self._held, []
        answers: dict[MessageItem | None, str] = {}
        for assent in held:
            turn, reply = assent.turn, assent.reply
            # Clients stop playing at `speech_started`.
            if not self._replies.speaking:
                self._context.emit(assent.started)
                self._context.emit(assent.stopped)
            if reply is None or not self._context.conversation.find(reply.id):
                after = None
            elif self._is_answer(assent.played, reply):
                after, answers[reply] = answers.get(reply, reply.id), turn.id
            else:
                # After the reply, a model would read "yeah" as consent to words that came later.
                after = self._context.conversation.previous_id(reply.id) or ROOT
            self._transcripts.commit_as_item(turn, after)
            self._transcripts.reveal(turn)
        return bool(answers) and self._context.conversation.items[-1].id in answers.values()

    def _is_answer(self, played: str, reply: MessageItem) -> bool:
        # Only now is it known which sentence was the last.
        unplayed = (reply.parts[0].text or "")[len(played) :]
        return self._context.judges.overlap.is_answer(ReplyPlace(played, unplayed))
