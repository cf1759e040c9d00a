"""More callers speak at once than the KV cache holds: `benchmarks/full_cache.py`, but smaller."""

from tests.support.digit_callers import long_strings, mistakes, say_at_once
from tests.support.digits import lay_out_as_published
from tests.support.paths import FIXTURES
from tests.support.server import serving
from tests.support.spoken_digits import read_recordings
from tests.support.voxtral_peer import Watched, built_in

CALLERS = 12


async def test_callers_share_a_full_cache_and_no_audio_is_lost(tmp_path):
    strings = long_strings(read_recordings(lay_out_as_published(tmp_path)), CALLERS, seconds=16)
    tight = {"model": FIXTURES / "voxtral-digits", "num_gpu_blocks_override": 14}
    async with built_in(1024, CALLERS, **tight) as recogniser:
        assert recogniser.link.description["kv_streams"] == 2
        watched = Watched(recogniser)
        async with serving(engine=watched.cascade()) as server:
            heard = await say_at_once(server.url, strings, realtime=True)
            assert await server.metric("antiphon_rollovers_total") >= CALLERS
    segments = [segment for segment, _ in watched.segments]
    assert all(segment.flushed for segment in segments)
    assert sum(s.fed_samples for s in segments) == sum(len(s.samples) for s in strings)
    # Where the cuts fall depends on timing, and the fixture is not perfect.
    assert sum(mistakes(strings, heard).values()) <= 6
