"""What a record stores of values that JSON cannot hold."""

import orjson

from antiphon_server.records.writing.encoding import Encoder
from antiphon_server.session.commands import TruncateItem
from antiphon_server.session.settings import SessionSettings


def test_a_clients_huge_number_does_not_stop_the_record():
    fields = Encoder((), SessionSettings()).fields(TruncateItem("item_1", int(1e300)))
    assert orjson.loads(orjson.dumps(fields))["audio_end_ms"] == 2**63 - 1
