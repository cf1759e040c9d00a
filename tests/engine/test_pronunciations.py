"""The pronunciation file, and what its entries do to a clause."""

from pathlib import Path

import pytest

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.text.reading.pronunciations import Pronunciations, read_pronunciations
from antiphon_engine.text.reading.spoken_form import spoken_form
from tests.engine.test_reader import said

STORED = Path(__file__).parents[1] / "stored" / "pronunciations-v1.toml"
ENTRIES = read_pronunciations(str(STORED))


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Ask **Dr. Nguyen's** nurse.", "Ask Doctor Win's nurse."),
        ("Metformin, METFORMIN or metformins", "Met-FOR-min, Met-FOR-min or metformins"),
        ("NGUYEN or Nguyens", "NGUYEN or Nguyens"),
        ("St. John is open 24/7.", "Sinjin is open twenty-four seven."),
        ("Node.js and Zoe\u0308", "Node jay ess and Zo-ee"),
        ("Nguyen@example.com", "Nguyen at example dot com"),
    ],
)
def test_entries_of_version_1_replace_whole_words(written, spoken):
    assert spoken_form(written, "en-US", pronunciations=ENTRIES).text == spoken


def test_the_longest_entry_wins_and_what_it_says_is_not_looked_up_again():
    entries = Pronunciations({"new": "old", "new york": "new yawk", "東京": "Tokyo"})
    assert spoken_form("New York is new", "en", pronunciations=entries).text == "New yawk is old"
    assert spoken_form("在東京。", "zh", pronunciations=entries).text == "在Tokyo。"


def test_a_written_word_is_heard_only_when_all_of_its_pronunciation_is():
    text, ends = spoken_form("Open 24/7 now", "en-US", pronunciations=ENTRIES)
    assert text[: ends[len("Open 24/7") - 1]] == "Open twenty-four seven"


@pytest.mark.parametrize("options", [{}, {"as_written": True}, {"voices": ()}])
async def test_the_voice_gets_the_pronunciation_and_the_transcript_keeps_the_word(options):
    [line] = await said("Please ask for Nguyen.", pronunciations=ENTRIES, **options)
    assert line.endswith(": Please ask for Win.")


def test_a_large_file_from_windows_is_read_whole(tmp_path):
    lines = ["version = 1", "[words]", *(f'"word{n}" = "said"' for n in range(5000))]
    (path := tmp_path / "words.toml").write_text("\r\n".join(lines), "utf-8-sig")
    assert len(read_pronunciations(str(path))) == 5000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[words]\na = "b"', "line 1: The file must start with `version = 1`"),
        (b"# mine\nversion = 2", "line 2: The file must start"),
        (b'version = 1\nNguyen = "win"', r"line 2: 'Nguyen' must be an entry below .* \[words\]"),
        (b'version = 1\n[words]\na = "b"\n"c" = 3', "line 4: 'c' needs 1 to 200 characters"),
        (b'version = 1\n[words]\na = " "', "line 3: 'a' needs"),
        (b'version = 1\n[words]\nNode.js = "b"', "line 3: Put quotes round"),
        (b'version = 1\n[words]\n"' + b"a" * 61 + b'" = "b"', "line 3: A written word must"),
        (b'version = 1\n[words]\na = "b"\na = "c"\n', "not valid TOML.*line 4"),
        (b'version = 1\n[words]\n"Zo\xeb" = "b"', "line 3: This is not UTF-8"),
        pytest.param(b"x=" + b"[" * 2000, "nested too deeply", id="nested"),
        pytest.param(b"#" * (9 << 20), "larger than 8 MiB", id="large"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, content, cause):
    path = tmp_path / "words.toml"
    if content:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        read_pronunciations(str(path))
