"""From a session's events to segments, cues, SRT and WebVTT."""

import itertools
import random
from dataclasses import replace

import pytest

from antiphon_engine.contract.details import TranscriptDetails, Word
from antiphon_server.session import events
from antiphon_server.transports.uploads.cues import TimedText, to_cues
from antiphon_server.transports.uploads.formats import segment_json
from antiphon_server.transports.uploads.merging import MergedTranscript
from antiphon_server.transports.uploads.subtitles import to_srt, to_vtt
from antiphon_server.transports.uploads.timeline import Timeline
from tests.support.sim_speech import words


def test_subtitles_have_each_formats_layout():
    segments = [
        TimedText(0.5, 59.9996, "One."),
        TimedText(60, 61, " "),
        TimedText(3661.25, 3662.25, "Two."),
    ]
    assert to_srt(segments) == (
        "1\n00:00:00,500 --> 00:01:00,000\nOne.\n\n2\n01:01:01,250 --> 01:01:02,250\nTwo.\n\n"
    )
    assert to_vtt(segments[:1]) == "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\nOne.\n\n"


def test_a_long_segment_becomes_cues_that_fit_and_follow_on():
    cues = [cue.split("\n") for cue in to_srt([TimedText(10, 30, words(50))]).strip().split("\n\n")]
    lines = [line for cue in cues for line in cue[2:]]
    assert " ".join(lines) == words(50)
    assert max(map(len, lines)) <= 42 and max(map(len, cues)) == 4
    starts, ends = zip(*(cue[1].split(" --> ") for cue in cues), strict=True)
    assert (*starts, "00:00:30,000") == ("00:00:10,000", *ends)


def test_spoken_markup_stays_text():
    segments = [TimedText(0, 1, "<b>a & b\n\nc --> d {\\an8}")]
    assert to_vtt(segments).split("\n")[3] == "&lt;b&gt;a &amp; b c --&gt; d {\\an8}"
    shown = to_srt(segments).split("\n")[2]
    assert shown.replace("\u2060", "") == "<b>a & b c --> d {\\an8}"
    assert not any(markup in shown for markup in ("<b", "-->", "{\\"))


def spoken(text, start_s=0.0, word_s=0.3):
    """A segment with timed words. Each `_` is a word's length of silence."""
    timed = tuple(
        Word(f" {word}", start_s + index * word_s, start_s + (index + 1) * word_s)
        for index, word in enumerate(text.split())
        if word != "_"
    )
    return TimedText(start_s, timed[-1].end_s, text.replace(" _", ""), TranscriptDetails(timed))


def shown(*segments):
    return [cue.text.replace("\n", " ") for cue in to_cues(segments)]


@pytest.mark.parametrize("mark", [".", ",", " _"])
def test_cues_break_at_phrases_and_start_with_their_first_word(mark):
    first = f"We had hoped to finish the bridge by the spring{mark}"
    second = "But the river rose in March and took the eastern pier away with it"
    cues = to_cues([spoken(f"{first} {second}", 10)])
    assert [cue.text.replace("\n", " ") for cue in cues] == [first.removesuffix(" _"), second]
    assert cues[1].start_s == pytest.approx(10 + 0.3 * len(first.split()))


def test_a_title_ends_no_sentence():
    text = "I spoke at length to Dr. Watson about it all."
    assert shown(spoken(text)) == [text]


def test_a_short_cue_joins_its_neighbour_or_stays_on_into_silence():
    assert shown(spoken("Yes."), spoken("I think that we should.", 0.6)) == [
        "Yes. I think that we should."
    ]
    [alone, _] = to_cues([spoken("Yes."), spoken("I think that we should.", 5)])
    assert (alone.start_s, alone.end_s) == (0, 1)


def test_any_speech_gives_cues_that_hold_every_word_and_can_be_read():
    rng, segments, start_s = random.Random(0), [], 0.0
    for _ in range(200):
        marks = rng.choices([" ", ", ", ". ", " _ "], [12, 1, 2, 1], k=rng.choice([1, 2, 9, 60]))
        text = "".join(words(1, rng.randrange(64)).title() + mark for mark in marks)
        segments.append(spoken(text.strip(), start_s, rng.uniform(0.2, 0.5)))
        start_s = segments[-1].end_s + rng.choice([0.1, 0.6, 4])
    cues = to_cues(segments)
    assert " ".join(shown(*segments)) == " ".join(segment.text for segment in segments)
    assert all(0.999 < cue.end_s - cue.start_s <= 7 for cue in cues)
    assert all(a.end_s <= b.start_s for a, b in itertools.pairwise(cues))
    assert all(len(line) <= 42 for cue in cues for line in cue.text.split("\n"))


def test_chinese_gets_shorter_lines_and_no_spaces():
    clauses = ("我们希望在春天之前建成这座桥", "但是三月河水上涨", "把东边的桥墩整个冲走了")
    text = "\uff0c".join([*clauses, "工程只好停了下来。"])
    cues = to_cues([TimedText(0, 0.4, "好。"), TimedText(0.5, 9, text)])
    lines = [line for cue in cues for line in cue.text.split("\n")]
    assert "".join(lines) == f"好。{text}"
    assert all(len(line) <= 21 and line[-1] in "\uff0c。" for line in lines)


def play(transcript, timeline, turn):
    """The text that a turn releases."""
    return "".join(
        transcript.advance(timeline, timeline.follow(event))
        for event in (
            events.SpeechStarted("item", round(1000 * turn.start_s)),
            events.SpeechStopped("item", round(1000 * turn.end_s) + 400),
            events.Committed("item", None),
            events.TranscriptDelta("item", turn.text),
            events.TranscriptCompleted("item", turn.text, 0, details=turn.details),
        )
    )


def transcript_of(*turns):
    transcript = MergedTranscript()
    for turn in turns:
        play(transcript, transcript.timelines[0], turn)
    return transcript


def test_a_track_waits_for_a_slower_one_that_spoke_in_its_pause():
    transcript = MergedTranscript()
    transcript.timelines.append(Timeline(start_s=2))
    left, right = transcript.timelines
    left.channel, right.channel = 0, 1
    assert play(transcript, left, spoken("One two _ _ _ _ _ _ _ _ four", 1)) == "One two"
    assert play(transcript, right, spoken("three", 0.5)) + transcript.finish() == " three four"
    assert [(s.channel, s.start_s) for s in transcript.segments()] == [(0, 1), (1, 2.5), (0, 4)]


def test_a_cue_has_one_channels_words_and_may_overlap_anothers():
    long = replace(spoken("I was going to say that we should wait."), channel=0)
    cues = to_cues([long, replace(spoken("Yes.", 0.5), channel=1)])
    assert [(cue.text, cue.start_s) for cue in cues] == [(long.text, 0), ("Yes.", 0.5)]
    assert cues[0].end_s == long.end_s


def test_turns_are_joined_as_their_script_is_and_the_main_language_is_named():
    chinese, english = (TranscriptDetails(languages=(code,)) for code in ("zh", "en"))
    transcript = transcript_of(
        TimedText(0, 1, "Hello.", english),
        TimedText(2, 5, "今天天气很好。", chinese),
        TimedText(6, 8, "我们走吧。", chinese),
    )
    assert transcript.text == "Hello. 今天天气很好。我们走吧。"
    assert transcript.languages == ["zh", "en"]


def test_a_pause_between_timed_words_divides_a_turn():
    first, second = transcript_of(spoken("One two _ _ _ three", 1)).segments()
    assert (first.text, second.text) == ("One two", "three")
    assert (first.end_s, second.start_s) == pytest.approx((1.6, 2.5))


def test_confidence_is_the_models_own_or_null():
    sure = segment_json(
        TimedText(0, 1, "la " * 50, TranscriptDetails(avg_logprob=-0.2, no_speech_prob=0.1))
    )
    assert (sure["avg_logprob"], sure["no_speech_prob"]) == (-0.2, 0.1)
    unknown = segment_json(TimedText(0, 1, "Good morning."))
    assert unknown["avg_logprob"] is unknown["no_speech_prob"] is None
    assert unknown["compression_ratio"] < 2.4 < sure["compression_ratio"]
