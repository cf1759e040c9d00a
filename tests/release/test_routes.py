"""The HTTP routes, the ways to present a key, and the metrics."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus

from tests.release.harness import KEY, SPEECH, facts, speech_pcm

UPLOADS = "/v1/audio/transcriptions"
SECRETS = "/v1/realtime/client_secrets"


def answers(responses):
    seen = set()
    for name, response in responses.items():
        media_type = response.headers["content-type"].partition(";")[0]
        seen.add(f"{name}: {response.status_code} {media_type}")
        if media_type == "application/json":
            seen |= facts(name, response.json())
    return seen


def test_routes(server, released):
    wanted = {"expires_after": {"seconds": 60}, "session": {"instructions": "Be brief."}}
    paths = ("/", "/health", "/metrics", "/v1/models")
    responses = {f"GET {path}": server.request("GET", path) for path in paths}
    responses |= {f"GET {path}, no key": server.request("GET", path, None) for path in paths}
    responses |= {f"{p}, no key": server.request("POST", p, None) for p in (UPLOADS, SECRETS)}
    responses["HEAD /"] = server.request("HEAD", "/")
    responses["secret"] = server.request("POST", SECRETS, json=wanted)
    responses["lasting secret"] = server.request(
        "POST", SECRETS, json={"expires_after": {"seconds": 10**9}}
    )
    released("routes", answers(responses))


def test_uploads(server, released):
    audio = SPEECH.read_bytes()
    forms = ("json", "text", "verbose_json", "srt", "vtt")
    hints = {"model": "whisper-1", "language": "en", "prompt": "France", "temperature": "0"}
    hints |= {"keywords[]": "Paris", "timestamp_granularities[]": "segment"}
    responses = {form: server.upload(audio, response_format=form, **hints) for form in forms}
    responses["stream"] = server.upload(audio, stream="true")
    responses["not audio"] = server.upload(b"Dear diary")
    responses["unknown format"] = server.upload(audio, response_format="braille")
    responses["not a form"] = server.request("POST", UPLOADS, json={})
    responses["no file"] = server.request("POST", UPLOADS, files={"other": audio})
    *events, end = (line[6:] for line in responses["stream"].text.splitlines() if line)
    assert end == "[DONE]"
    assert responses["text"].text == responses["json"].json()["text"] + "\n" != "\n"
    assert responses["srt"].text.startswith("1\n00:00:00,")
    assert responses["vtt"].text.startswith("WEBVTT\n")
    released("uploads", answers(responses) | facts("stream", [*map(json.loads, events)]))


def test_a_socket_takes_a_key_or_a_secret_in_either_place(server):
    wanted = {"session": {"instructions": "Be brief."}}
    secret = server.request("POST", SECRETS, json=wanted).json()["value"]
    for key, instructions in ((KEY, ""), (secret, "Be brief.")):
        browser = {"key": None, "subprotocols": ["realtime", f"openai-insecure-api-key.{key}"]}
        for options in ({"key": key}, browser):
            with server.call(**options) as caller:
                assert caller.until("session.created")["session"]["instructions"] == instructions
    with pytest.raises(InvalidStatus, match="401"), server.call(key="wrong"):
        pass


def test_flags_and_variables_take_effect(either):
    models = {model["role"]: model for model in either.request("GET", "/v1/models").json()["data"]}
    assert [model.get("max_model_len") for model in models.values()][:2] == [1024, 3000]
    assert next(iter(models.values()))["max_sessions"] == 17
    allowed = either.request("GET", "/v1/models", headers={"Origin": "https://app.example"})
    assert allowed.headers["access-control-allow-origin"] == "https://app.example"


def test_a_server_with_no_key_answers_only_to_its_own_names(workers, released):
    asked = [("Host", "b.example"), ("Host", "c.example"), ("Origin", "https://c.example")]
    responses = {" ".join(h): workers.request("GET", "/v1/models", None, [h]) for h in asked}
    assert responses.pop("Host b.example").status_code == 200
    released("strangers", answers(responses))


def test_json_logs(workers, released):
    released("json_logs", {f"a line has {key}" for key in json.loads(workers.log[0])})


@pytest.mark.parametrize("name", ["server", "workers"])
def test_metrics(name, request, released):
    server = request.getfixturevalue(name)
    server.upload(SPEECH.read_bytes())
    with pytest.raises(InvalidStatus), server.call(key=None, origin="https://c.example"):
        pass
    with server.call() as caller:
        caller.ask("input_audio_buffer.commit", "error")
        caller.say(speech_pcm() + bytes(48_000))
        caller.until("response.done")
    seen, counted = set(), set()
    for family in text_string_to_metric_families(server.request("GET", "/metrics").text):
        for series, labels, value, *_ in family.samples:
            if series.startswith(("antiphon_", "process_")) and not series.endswith("_created"):
                seen.add(f"{family.type} {series}{{{','.join(sorted(labels))}}}")
                seen |= {f"{series} le={labels['le']}"} if "le" in labels else set()
                counted |= {(series, label) for label in labels.values() if value}
    refusal = "invalid_api_key" if name == "server" else "origin_not_allowed"
    assert counted >= {
        ("antiphon_turns_total", "completed"),
        ("antiphon_responses_total", "completed"),
        ("antiphon_refused_events_total", "input_audio_buffer_commit_empty"),
        ("antiphon_refusals_total", refusal),
    }
    processes = {label for series, label in counted if series == "process_cpu_seconds_total"}
    assert processes == ({"0", "1", "front"} if name == "workers" else set())
    released(f"metrics_{name}", seen)
