"""Kokoro's queue, phonemes, voices and files. tests/peers/kokoro has the real weights."""

import json
import math
from pathlib import Path

import numpy as np
import orjson
import pytest

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.messages import HostKind
from antiphon_engine.kokoro import DEFAULT_MODEL, RATE_HZ
from antiphon_engine.kokoro.files import Files
from antiphon_engine.kokoro.messages import KokoroKind, Order
from antiphon_engine.kokoro.phonemes import Phonemiser
from antiphon_engine.kokoro.phrase import STYLE_SIZE, finished
from antiphon_engine.kokoro.phrase_queue import PhraseQueue
from antiphon_engine.kokoro.voices import PUBLISHED, listed
from antiphon_engine.onnx_kit import store
from antiphon_server.setup import registry
from antiphon_server.setup.flags import parse_config

STYLES = np.zeros((510, STYLE_SIZE), np.float32)
SPOILT = 99


class Lane:
    """Takes one second by the queue's clock for each phrase."""

    def __init__(self, queue):
        self._queue = queue

    def start(self, phrase):
        self._done_s = self._queue.now_s + 1
        self._wave = np.full(100, np.nan if SPOILT in phrase.ids else 0.5, np.float32)

    def wave(self):
        return self._wave if self._queue.now_s >= self._done_s else None


class Queue:
    name, max_phonemes, strained_s = "scripted", 100, 2.0

    def __init__(self, lanes=1):
        self.lanes, self.now_s = [Lane(self) for _ in range(lanes)], 100.0
        self.speaker = PhraseQueue(Files(Path(), {}, {"amy": STYLES}), self, lambda: self.now_s)

    def ask(self, name, due_s=0.0, is_background=False, phonemes=(1, 2, 3)):
        order = Order(
            phonemes=phonemes, voice="amy", speed=1, is_background=is_background, due_s=due_s
        )
        self.speaker.apply(KokoroKind.SAY, name, orjson.dumps(order))

    def fill_lanes(self):
        for _ in self.lanes:
            self.speaker.step(self.now_s)

    def step(self):
        """The phrases that are said in the next second."""
        self.fill_lanes()
        self.now_s += 1
        self.late_s = self.speaker.step(self.now_s)
        self.news = self.speaker.report(self.now_s)
        return [name for _, name, _ in self.news]

    def rest(self):
        steps = []
        while self.speaker.wait_s(self.now_s) < math.inf:
            steps.append(self.step())
        return steps


def test_the_clause_that_is_needed_earliest_goes_first():
    queue = Queue()
    queue.ask("for no call", is_background=True)
    queue.ask("late in a reply", due_s=109)
    queue.ask("second in a reply", due_s=103)
    queue.ask("first words")
    assert queue.step() == ["first words"]
    queue.ask("newer first words")
    assert queue.rest() == [
        ["newer first words"],
        ["second in a reply"],
        ["late in a reply"],
        ["for no call"],
    ]


def test_new_replies_do_not_starve_one_that_has_run_dry():
    queue, said = Queue(), []
    queue.ask("second", due_s=101.5)
    for name in "abc":
        queue.ask(name)
        said += queue.step()
    assert said == ["a", "b", "second"]


def test_a_phrase_that_nobody_wants_any_more_is_not_said():
    queue = Queue()
    queue.ask("interrupted")
    queue.ask("wanted")
    queue.speaker.apply(HostKind.CLOSE, "interrupted", b"")
    assert queue.rest() == [["wanted"]]


def test_a_phrase_that_is_given_up_while_it_is_said_gets_no_answer():
    queue = Queue()
    queue.ask("interrupted")
    queue.fill_lanes()
    queue.speaker.apply(HostKind.CLOSE, "interrupted", b"")
    assert queue.rest() == [[]]


def test_lanes_say_the_most_urgent_phrases_side_by_side():
    queue = Queue(lanes=2)
    queue.ask("for no call", is_background=True)
    queue.ask("later", due_s=200)
    for name in "abc":
        queue.ask(name)
    assert queue.rest() == [["a", "b"], ["c", "later"], ["for no call"]]


@pytest.mark.parametrize("reason", ["time", "one for each lane", "first words", "nearly due"])
def test_a_phrase_that_can_wait_gathers_others_until_there_is_a_reason(reason):
    queue = Queue(lanes=2 if reason == "one for each lane" else 9)
    queue.ask("later", due_s=105)
    queue.fill_lanes()
    assert queue.speaker.wait_s(queue.now_s) == pytest.approx(0.15)
    if reason == "time":
        queue.now_s += 0.2
    else:
        queue.ask(reason, due_s={"first words": 0, "nearly due": 100.2}.get(reason, 106))
    assert "later" in queue.step()


def test_a_wave_that_is_not_finite_fails_only_its_own_phrase():
    queue = Queue(lanes=2)
    queue.ask("spoilt", phonemes=[SPOILT])
    queue.ask("sound")
    queue.step()
    assert [news[:2] for news in queue.news] == [
        (KokoroKind.FAILED, "spoilt"),
        (KokoroKind.SAMPLES, "sound"),
    ]


@pytest.mark.parametrize(
    ("priority", "late_s"), [({}, 3), ({"due_s": 500}, 0), ({"is_background": True}, 0)]
)
def test_only_callers_who_are_kept_waiting_count_as_late(priority, late_s):
    queue = Queue()
    for name in "abc":
        queue.ask(name, **priority)
    queue.rest()
    assert queue.late_s == late_s


def test_a_phrase_starts_at_once_ends_in_a_pause_and_never_clips():
    silence = np.zeros(RATE_HZ, np.float32)
    samples = finished(np.concatenate([silence, silence + 1.5, silence]), 1.0)
    loud = np.flatnonzero(samples)
    assert (loud[0], len(samples) - loud[-1] - 1) == (0.04 * RATE_HZ, 0.2 * RATE_HZ)
    assert set(samples[loud]) <= {31_999, 32_000}


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = json.loads(store.hub_file(DEFAULT_MODEL, "tokenizer.json").read_bytes())
    return tokenizer["model"]["vocab"]


@pytest.fixture(scope="module")
def phonemiser(vocabulary):
    return Phonemiser(vocabulary)


@pytest.mark.parametrize(
    ("locale", "text", "sounds"),
    [
        ("en-US", "Go, my child!", "ɡO, mI ʧIld!"),  # noqa: RUF001
        ("en-GB", "**Go** home.", "ɡQ hQm."),  # noqa: RUF001
        ("es-ES", "mucho", "muʧo"),
    ],
)
def test_phonemes_are_spelt_as_kokoro_learnt_them(phonemiser, locale, text, sounds):
    (sentence,) = phonemiser.sentences(text, locale)
    assert sentence.translate(dict.fromkeys(map(ord, "ˈˌ"))) == sounds


@pytest.mark.parametrize("text", ["I have it.", "I'm here.", "I'll go."])
def test_the_word_i_gets_the_stress_that_keeps_it_audible(phonemiser, text):
    assert phonemiser.sentences(text, "en-US")[0].startswith("ˌI")


@pytest.mark.parametrize("text", ["", "...", "**", "\x00\ud800"])
def test_text_with_no_words_has_no_phrases(phonemiser, text):
    assert phonemiser.phrases(text, "en-US", 100) == []


@pytest.mark.parametrize("text", ["one more word, " * 30, "ba" * 60])
def test_a_long_sentence_is_cut_with_nothing_lost_but_spaces(phonemiser, vocabulary, text):
    space = vocabulary[" "]
    cut, whole = (phonemiser.phrases(text, "en-US", limit) for limit in (27, 9999))
    assert max(map(len, cut)) <= 27 < max(map(len, whole))
    assert [i for p in cut for i in p if i != space] == [i for p in whole for i in p if i != space]


@pytest.mark.parametrize(
    ("default", "first"), [(None, "af_heart"), ("bf_emma", "bf_emma"), ("cedar", "am_michael")]
)
def test_the_default_voice_is_listed_first(default, first):
    assert listed(sorted(PUBLISHED), default)[0].name == first


def test_a_default_voice_that_kokoro_lacks_is_refused():
    with pytest.raises(StartupError, match="such as af_heart"):
        listed(PUBLISHED, "en_US-ljspeech-medium")


def test_a_folder_gives_the_voices_that_it_has_and_its_faults_are_named(tmp_path):
    for name in ("onnx", "voices"):
        (tmp_path / name).mkdir()
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a": 1}}}')
    (tmp_path / "onnx/model.onnx").touch()
    with pytest.raises(StartupError, match=r"has no voices/af_heart\.bin"):
        Files.fetch(str(tmp_path))
    STYLES.tofile(tmp_path / "voices/mine.bin")
    assert list(Files.fetch(str(tmp_path)).styles) == ["mine"]
    STYLES[:9].tofile(tmp_path / "voices/short.bin")
    with pytest.raises(StartupError, match=r"Cannot load .*short\.bin"):
        Files.fetch(str(tmp_path))


@pytest.mark.parametrize(
    ("flags", "builder"),
    [
        ("", "_piper"),
        ("--tts-model kokoro", "_kokoro"),
        ("--tts-model kokoro:/models/mine", "_kokoro"),
        ("--tts-model kokoro --tts-url http://127.0.0.1:1/v1", "_remote_voice"),
    ],
)
def test_kokoro_speaks_only_when_asked_for(flags, builder):
    config = parse_config(["--engine", "voxtral", *flags.split()])
    assert registry.choose_models(config)["voice"].build is getattr(registry, builder)
