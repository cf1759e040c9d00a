"""SRT and WebVTT."""

from antiphon_server.transports.uploads.subtitles import TimedText, to_srt, to_vtt
from tests.support.sim_speech import words


def test_subtitles_have_each_formats_layout():
    segments = [
        TimedText(0.5, 59.9996, "One."),
        TimedText(60, 61, " "),
        TimedText(3661.25, 3662, "Two."),
    ]
    assert to_srt(segments) == (
        "1\n00:00:00,500 --> 00:01:00,000\nOne.\n\n2\n01:01:01,250 --> 01:01:02,000\nTwo.\n\n"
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
