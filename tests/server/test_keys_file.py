"""Reading the keys file: seeded random files, whole, damaged and caught while being written."""

import asyncio
import contextlib
import json
import random
import string

import pytest

from antiphon_engine.contract.errors import StartupError
from antiphon_server.setup import watched_file
from antiphon_server.setup.config import Config
from antiphon_server.setup.keys import KeySource
from tests.support.keys import SALES, SUPPORT, toml
from tests.support.virtual_time import on_virtual_time

NAME_CHARS = string.ascii_letters + string.digits + "-_"
KEY_CHARS = [chr(code) for code in range(0x21, 0x7F)]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.toml"


def random_file(rng):
    """Its bytes, in any of TOML's spellings, and each name's key and limit."""
    teams = {
        "".join(rng.choices(NAME_CHARS, k=rng.randint(1, 12))): (
            "".join(rng.choices(KEY_CHARS, k=rng.randint(16, 24))),
            rng.choice([None, 0, 4, 400]),
        )
        for _ in range(rng.randint(1, 4))
    }
    lines, is_inline = [rng.choice(["", "# Équipes"])], rng.random() < 0.3
    for name, (key, limit) in teams.items():
        fields = [f"key = {json.dumps(key)}", *[f"max_sessions={limit}"] * (limit is not None)]
        rng.shuffle(fields)
        lines += [f"{name} = {{{', '.join(fields)}}}"] if is_inline else [f"[{name}]", *fields, ""]
    text = rng.choice(["\n", "\r\n"]).join(lines)
    return text.encode(rng.choice(["utf-8", "utf-8-sig"])), teams


def teams_in(keys):
    return {name: (key.value, key.max_sessions) for name, key in keys.items()}


@contextlib.asynccontextmanager
async def following(file, apply=None):
    """The source, and the teams after each edit that it has applied."""
    source, applied = KeySource(Config(keys_file=str(file))), []
    source.load()
    task = asyncio.create_task(source.follow(apply or (lambda new: applied.append(teams_in(new)))))
    try:
        yield source, applied
        assert not task.done()
    finally:
        task.cancel()


def test_any_good_file_opens_whole(file):
    for seed in range(200):
        content, teams = random_file(random.Random(seed))
        file.write_bytes(content)
        assert teams_in(KeySource(Config(keys_file=str(file))).load()) == teams, seed


def test_a_damaged_file_opens_or_is_refused_without_quoting_a_key(file):
    refused = 0
    for seed in range(500):
        rng = random.Random(seed)
        content, teams = random_file(rng)
        start = rng.randrange(len(content))
        noise = rng.choice([b"", rng.randbytes(3), b"[" * 3000, b"{a=" * 3000, b"9" * 5000, b"\n"])
        file.write_bytes(content[:start] + noise + content[start + rng.randrange(5) :])
        try:
            KeySource(Config(keys_file=str(file))).load()
        except StartupError as error:
            refused += 1
            assert not any(key[:8] in str(error) for key, _ in teams.values()), seed
    assert refused > 250


@pytest.mark.parametrize("seed", range(3))
@on_virtual_time
async def test_a_file_that_is_open_for_writing_changes_nothing_at_any_byte(file, seed):
    content, teams = random_file(random.Random(seed))
    file.write_bytes(content)
    async with following(file) as (source, applied):
        with file.open("wb", buffering=0) as writer:
            for byte in content:
                await asyncio.sleep(6)
                writer.write(bytes([byte]))
            writer.write(b"\n")
            assert (applied, source.is_broken) == ([], False)
        await asyncio.sleep(2)
    assert applied == [teams]


@pytest.mark.parametrize("seed", range(3))
@on_virtual_time
async def test_a_file_that_is_written_in_several_goes_revokes_nothing_at_any_byte(file, seed):
    content, teams = random_file(random.Random(seed))
    file.write_bytes(content)
    async with following(file) as (source, applied):
        for length in range(len(content) + 1):
            file.write_bytes(content[:length])
            await asyncio.sleep(3)
        assert not source.is_broken
    assert applied[-1] == teams
    for name, (key, _) in teams.items():
        assert all(each[name][0] == key for each in applied)


@on_virtual_time
async def test_an_empty_file_never_revokes_and_a_deliberate_removal_does(file):
    file.write_text(toml(first=(SUPPORT, 1), second=(SALES, 1), last=(SALES * 2, 1)))
    async with following(file) as (source, applied):
        for text, wait_s, names in [
            ("\ufeff\n", 300, None),
            (toml(second=(SALES, 1), last=(SALES * 2, 1)), 1.5, ["second", "last"]),
            (toml(second=(SALES, 1)), 6, ["second"]),
            ("# Nobody.", 6, []),
        ]:
            file.write_text(text)
            await asyncio.sleep(wait_s)
            assert source.is_broken == (names is None)
            assert (list(applied.pop()) if applied else None) == names


@on_virtual_time
async def test_a_writer_that_never_closes_the_file_delays_an_edit_for_a_minute(file):
    file.write_text(toml(support=(SUPPORT, 1)))
    async with following(file) as (_, applied):
        with file.open("wb", buffering=0) as writer:
            writer.write(toml(sales=(SALES, 1)).encode())
            await asyncio.sleep(62)
            assert applied == [{"sales": (SALES, 1)}]


@on_virtual_time
async def test_no_failure_ends_reloading(file, caplog):
    def apply(keys):
        limits.append(1 / keys["sales"].max_sessions)

    limits = []
    file.write_text(toml(sales=(SALES, 2)))
    async with following(file, apply) as (source, _):
        for text, cause in [
            (toml(sales=(SALES, 0)), "ZeroDivisionError"),
            ("#" * (watched_file.MAX_BYTES + 1), "larger than 4 MiB"),
        ]:
            file.write_text(text)
            await asyncio.sleep(2)
            assert source.is_broken and cause in caplog.messages[-1]
        file.write_text(toml(sales=(SALES, 1)))
        await asyncio.sleep(2)
        assert (limits, source.is_broken) == ([1], False)
