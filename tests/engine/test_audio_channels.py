"""Which recordings are split by channel, and what each track then holds."""

import numpy as np
import pytest

from antiphon_engine.audio.files.channels import find_speakers, to_tracks
from antiphon_engine.audio.pcm import join, to_float
from tests.support.channels import delayed, in_a_room, laid_out, with_bleed
from tests.support.sim_speech import fixture_speech

LONG = fixture_speech("long.wav")
FIRST, SECOND, THIRD = LONG[:96_000], LONG[96_000:192_000], fixture_speech("story.wav")
VOICE = LONG[:192_000] / 2
CALL = laid_out({0: FIRST, 14: THIRD}, {5.2: SECOND})


def blocks(audio, size=50_000):
    return (to_float(audio[start : start + size]) for start in range(0, len(audio), size))


def survey(audio):
    return list(find_speakers(blocks(audio)))[-1]


def speakers(audio):
    return tuple(survey(audio).channels)


def tracks(audio, *, piped=False):
    """By channel. One that began late is padded to the whole length."""
    steps = list(to_tracks(blocks(audio), None if piped else survey(audio)))
    whole = {}
    for index, last in enumerate(steps[-1]):
        samples = join([step[index].samples for step in steps if index < len(step)])
        whole[last.channel] = np.pad(samples, (len(audio) - len(samples), 0))
    return whole


def music(seed):
    rng, t = np.random.default_rng(seed), np.arange(6000) / 16_000
    pitches_hz = 220 * 2 ** (rng.integers(0, 24, len(VOICE) // len(t)) / 12)
    notes = [sum(np.sin(2 * np.pi * n * hz * t) / n for n in range(1, 6)) for hz in pitches_hz]
    return 1500 * np.concatenate(notes * np.exp(-6 * t))


def hiss(level):
    return np.random.default_rng(level).normal(0, level, len(VOICE))


ORDINARY = {
    "identical": lambda: (VOICE, VOICE),
    "fainter": lambda: (VOICE, VOICE / 30 + hiss(5)),
    "delayed by 3 ms": lambda: (VOICE, delayed(VOICE, 0.003)),
    "delayed by 400 ms": lambda: (VOICE, delayed(VOICE, 0.4)),
    "opposed": lambda: (VOICE + hiss(200), hiss(201) - VOICE),
    "opposed in pairs": lambda: (VOICE, -VOICE, VOICE, -VOICE),
    "one silent": lambda: (0 * VOICE, VOICE),
    "one hissing": lambda: (VOICE, hiss(100)),
    "across a room": lambda: (in_a_room(VOICE, 1, 0.8), in_a_room(VOICE, 2, 0.8)),
    "over wide music": lambda: (VOICE + music(1), VOICE + music(2)),
    "beside music": lambda: (VOICE, music(1)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_stereo_is_mixed_and_does_not_cancel(name):
    audio = np.stack(ORDINARY[name](), axis=1).astype(np.int16)
    assert speakers(audio) == ()
    assert tracks(audio)[None].std() > 0.4 * VOICE.std()


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    "audio",
    [
        CALL,
        CALL[:, ::-1] // np.array([1, 20], np.int16),
        laid_out({0: FIRST}, {0: SECOND}),
        laid_out({0: FIRST, 6: SECOND, 12: FIRST}, {15: fixture_speech("capital.wav")[:12_000]}),
        laid_out({9: THIRD}, {0: FIRST}, {5: SECOND}),
    ],
    ids=["call", "uneven", "at once", "one late word", "three"],
)
def test_each_speakers_track_is_their_channel(audio, piped):
    split = tracks(audio, piped=piped)
    assert sorted(split) == list(range(audio.shape[1]))
    # From a pipe, the first speaker is mixed with silence, and so fainter, until the next speaks.
    for channel, samples in split.items():
        own = audio[:, channel]
        assert np.array_equal(samples, own) or (piped and np.corrcoef(samples, own)[0, 1] > 0.85)
        assert not samples[own == 0].any()


def test_copies_and_silent_channels_get_no_track():
    assert speakers(CALL[:, [0, 0, 1, 1, 1]] * np.array([1, 1, 0, 1, 1], np.int16)) == (0, 3)


@pytest.mark.parametrize("level_db", [-15, -30])
def test_bleed_is_silenced_and_overlapping_speech_is_kept(level_db):
    audio = with_bleed(CALL, level_db)
    split = tracks(audio)
    for channel, quiet in (0, slice(6 * 16_000 + 8000, 11 * 16_000)), (1, slice(0, 78_000)):
        assert np.mean(split[channel][quiet] != 0) < 0.02
        own = CALL[:, channel].astype(float)
        assert np.square(own[split[channel] != audio[:, channel]]).sum() < 0.005 * (own @ own)


def test_a_voice_in_the_middle_of_a_split_recording_is_on_one_track():
    split = tracks(laid_out({0: THIRD, 5: FIRST}, {0: THIRD, 12: SECOND}))
    assert np.array_equal(split[0][: len(THIRD)], THIRD)
    assert not split[1][: len(THIRD)].any()
