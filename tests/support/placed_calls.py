"""What a back end does with a telephone call, which must work whichever process holds it."""

from tests.support.server import COMPLETED, Caller
from tests.support.sim_speech import words

DESK = "tel:+15555550199"


async def act_on(call, action, headers=None, **body):
    path = f"/v1/realtime/calls/{call.id}/{action}"
    answer = await call.server.request("POST", path, headers=headers, json=body)
    assert answer.status_code == 200, answer.text


async def accept(call, headers=None):
    await act_on(call, "accept", headers, type="realtime", instructions=call.id)
    await call.answered()


async def talk_and_refer(call, headers=None):
    async with call.server.open_socket(call_id=call.id, headers=headers) as socket:
        sideband = Caller(socket)
        assert (await sideband.until("session.created"))["session"]["instructions"] == call.id
        await call.say(words(2))
        assert (await sideband.until(COMPLETED))["transcript"] == words(2)
        await call.hear_until(sideband.until("output_audio_buffer.stopped"))
        await act_on(call, "refer", headers, target_uri=DESK)
        assert await call.outcome() == ("transfer", DESK)
