"""Decides, for each clause of a reply, which voice says it and in which words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from antiphon_engine.contract.engine import Message, ReplyRequest, VoiceInfo
from antiphon_engine.contract.priority import Priority
from antiphon_engine.onnx_kit.threads import ModelThreads
from antiphon_engine.text.clauses import MAX_CLAUSE_CHARS
from antiphon_engine.text.reading.pronunciations import NO_PRONUNCIATIONS, Pronunciations
from antiphon_engine.text.reading.rewriting import Rewriting

_DEFAULT_LOCALE = "en-US"
_CONTEXT_CHARS = 120
_CONTEXT_MESSAGES = 8
_MAX_OVERLAYS = 64


@dataclass(frozen=True, slots=True)
class Utterance:
    text: str
    voice: str
    spoken_ends: tuple[int, ...] | None = None
    """As in `ReplyText`."""


@dataclass(slots=True)
class ReplyReading:
    """What the reader remembers from one clause of a reply to the next."""

    request: ReplyRequest
    before: str = ""
    locale: str | None = None


class Reader:
    """Prepares the clauses of all sessions, off the event loop. Its libraries load at `start`."""

    def __init__(
        self,
        *,
        as_written: bool = False,
        locales: Sequence[str] = (),
        default_voice: str | None = None,
        pronunciations: Pronunciations = NO_PRONUNCIATIONS,
    ) -> None:
        """`locales` are those of a voice that does not list its own. With none, it speaks any."""
        self._as_written = as_written
        self._default_voice = default_voice
        self._locales = tuple(locales)
        self._voices: tuple[VoiceInfo, ...] = ()
        self._pronunciations = pronunciations
        self._overlaid = lru_cache(_MAX_OVERLAYS)(pronunciations.overlaid)
        self._threads = ModelThreads("reader", 1)
        self._background_threads = ModelThreads("reader", 1)

    async def start(self, voices: tuple[VoiceInfo, ...]) -> None:
        self._voices = voices
        self._locales = tuple(dict.fromkeys(voice.locale for voice in voices)) or self._locales
        await self._threads.run(lambda _: self._warm_up())

    async def aclose(self) -> None:
        await self._threads.aclose()
        await self._background_threads.aclose()

    def _warm_up(self) -> None:
        self._locale_of("Ready.", self._first_locale)
        for locale in self._locales or (_DEFAULT_LOCALE, "de"):
            self._utterance("3 kg, 12:30.", "", "", locale, self._pronunciations)

    @property
    def _first_locale(self) -> str:
        return self._locales[0] if self._locales else _DEFAULT_LOCALE

    async def read(self, reply: ReplyReading, written: str, priority: Priority) -> Utterance:
        """The voice and the words for one clause.

        Background work has a thread of its own, so that no live clause queues behind it.
        """
        threads = self._background_threads if priority.is_background else self._threads
        return await threads.run(partial(self._read, reply, written))

    def _read(self, reply: ReplyReading, written: str, _unwanted: object) -> Utterance:
        before, name = reply.before, reply.request.voice
        reply.before = (before + written)[-_CONTEXT_CHARS:]
        own = reply.request.pronunciations
        words = self._overlaid(own) if own else self._pronunciations
        # Every session has the default voice's name, so that name is no choice.
        if name != self._default_voice:
            for voice in self._voices:
                if voice.name == name:
                    return self._utterance(written, before, name, voice.locale, words)
        if reply.locale is None:
            reply.locale = self._locale_of_conversation(reply.request)
        # A clause in another script speaks for itself. Others are judged with what led to them.
        is_other_script = not re.search("[A-Za-z]", written) and re.search(r"[^\W\d]", written)
        recent = written if is_other_script else max(written, reply.before, key=len)
        recent = recent[:MAX_CLAUSE_CHARS]
        reply.locale = self._locale_of(recent, reply.locale)
        for voice in self._voices:
            is_meant = voice.alias == name and name != self._default_voice
            if is_meant and _language(voice.locale) == _language(reply.locale):
                return self._utterance(written, before, voice.name, voice.locale, words)
        name = next((voice.name for voice in self._voices if voice.locale == reply.locale), name)
        return self._utterance(written, before, name, reply.locale, words)

    def _locale_of_conversation(self, request: ReplyRequest) -> str:
        """The language that a reply starts in.

        A first clause is often too short to judge, so it starts in the language of the call.
        """
        said = [e for e in request.history if isinstance(e, Message) and e.role != "system"]
        locale = self._first_locale
        for message in said[-_CONTEXT_MESSAGES:]:
            locale = self._locale_of(message.text[-_CONTEXT_CHARS:], locale, message.role == "user")
        return locale

    def _locale_of(self, text: str, current: str, by_caller: bool = False) -> str:
        first_of = {_language(locale): locale for locale in reversed(self._locales)}
        if len(first_of) == 1 or (self._as_written and not self._voices):
            return current
        from antiphon_engine.text.reading.languages import language_of

        default = _language(self._first_locale)
        language = language_of(text, _language(current), first_of, default, by_caller=by_caller)
        return first_of.get(language, language)

    def _utterance(
        self, written: str, before: str, voice: str, locale: str, words: Pronunciations
    ) -> Utterance:
        if self._as_written:
            clause = Rewriting(written)
            clause.edit(words.edits(written))
            ends = None if clause.text == written else clause.spoken_ends()
            return Utterance(clause.text.strip(), voice, ends)
        from antiphon_engine.text.reading.spoken_form import spoken_form

        text, ends = spoken_form(
            written,
            locale,
            before,
            other_scripts=not self._locales,
            pronunciations=words,
        )
        return Utterance(text, voice, ends)


def _language(locale: str) -> str:
    return locale.partition("-")[0]
