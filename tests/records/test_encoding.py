"""What a record stores of credentials, and of values that JSON cannot hold."""

import time

import orjson
import pytest

from antiphon_server.records.writing.encoding import Encoder
from antiphon_server.session.commands import TruncateItem
from antiphon_server.session.limits import MAX_TEXT_CHARS
from antiphon_server.session.settings import SessionSettings


def test_a_clients_huge_number_does_not_stop_the_record():
    fields = Encoder((), SessionSettings()).fields(TruncateItem("item_1", int(1e300)))
    assert orjson.loads(orjson.dumps(fields))["audio_end_ms"] == 2**63 - 1


@pytest.mark.parametrize("start", ["sip:", "-ek_", "://a:", "Bearer "])
def test_the_search_for_credentials_is_linear(start):
    """A search holds the GIL, so a slow one stops every call. A quadratic one takes minutes."""
    text = start * (MAX_TEXT_CHARS // len(start))
    began_s = time.thread_time()
    Encoder((), SessionSettings()).text(text)
    assert time.thread_time() - began_s < 2


def test_credentials_are_taken_out_of_any_text():
    secret = f"ek_{'a-_' * 20}.{'b' * 22}.default"
    text = f"key-{secret} sips:ada:pw@pbx sip:desk@pbx:5060 https://ada:p:w@host/ ek_short"
    assert Encoder((), SessionSettings()).text(text) == (
        "key-[secret] sips:[secret]@pbx sip:desk@pbx:5060 https://[secret]@host/ ek_short"
    )
