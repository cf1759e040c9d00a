"""`antiphon_server.client`, and the names that a released Ray configuration refers to."""

import ast
import inspect
import symtable
from pathlib import Path

import pytest
import yaml

import antiphon_server
from antiphon_server import client
from tests.release.harness import FILES, KEY, SPEECH, TRANSCRIPTION


def parameters(function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        yield f"{parameter.replace(annotation=parameter.empty)} ({place})"


def test_the_clients_names_and_signatures(released):
    seen = {f"exports {name}" for name in client.__all__ if hasattr(client, name)}
    functions = {"connect": client.connect, "ClientError": client.ClientError}
    functions |= {f"Session.{n}": f for n, f in vars(client.Session).items() if n[0] != "_"}
    for name, function in functions.items():
        if callable(function):
            kind = "async " * inspect.iscoroutinefunction(function)
            seen |= {f"{kind}{name}: {parameter}" for parameter in parameters(function)}
    released("client", seen)


async def test_a_program_that_uses_the_client(server):
    settings = {"audio": {"input": {"turn_detection": None}}}
    async with client.connect(server.url, api_key=KEY, settings=settings) as session:
        assert session.id.startswith("sess_")
        await session.stream(SPEECH)
        await session.stream([bytes(4800)])
        await session.commit()
        await session.send({"type": "response.create"})
        kinds = set()
        async for event in session:
            kinds.add(event["type"])
            if event["type"] == "response.done":
                await session.acknowledge(event["response"]["id"], 200)
            if event["type"] in ("playback.acknowledged", "error"):
                break
        assert {f"{TRANSCRIPTION}.completed", "playback.acknowledged"} <= kinds
        with pytest.raises(client.ClientError) as not_audio:
            await session.stream(__file__)
    with pytest.raises(client.ClientError) as closed:
        await session.commit()
    assert (not_audio.value.code, closed.value.code) == ("invalid_audio_file", "client_closed")
    for url, code in {server.url: "invalid_api_key", "ftp://127.0.0.1": "invalid_url"}.items():
        with pytest.raises(client.ClientError) as refused:
            async with client.connect(url):
                pass
        assert refused.value.code == code and refused.value.message


def test_what_the_released_ray_file_names_is_there():
    """Read and not imported, because Ray is installed only for the peer tests."""
    config = yaml.safe_load((FILES / "ray.yaml").read_text())
    [application] = config["applications"]
    [deployment] = application["deployments"]
    proxy_variables = config["controller_options"]["runtime_env"]["env_vars"]
    package = Path(antiphon_server.__file__).parent
    for import_path in (
        proxy_variables["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"],
        application["import_path"].replace(":", "."),
        deployment["request_router_config"]["request_router_class"],
    ):
        _, *module, name = import_path.split(".")
        source = package.joinpath(*module).with_suffix(".py").read_text()
        symbol = symtable.symtable(source, import_path, "exec").lookup(name)
        assert symbol.is_assigned() or symbol.is_imported(), import_path
    sources = [path.read_text() for path in (package / "ray_serve").glob("*.py")]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    fields = {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    assert application["args"].keys() <= fields
    assert deployment["name"] in {node.name for node in nodes if isinstance(node, ast.ClassDef)}
