"""An operator's list of written words and how each is said. docs/speaking.md has the format."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.text.reading.rewriting import Edit
from antiphon_engine.text.spacing import UNSPACED

VERSION = 1
_MAX_FILE_BYTES = 8 << 20
_MAX_WRITTEN_CHARS = 60
_MAX_SAID_CHARS = 200
# An address or a decimal is one token, so that no entry changes a part of it. The two ranges are
# accents and the vowel signs of Indian scripts, which `\w` lacks.
_TOKEN = re.compile(
    r"(?a:(?<![\w+-])[\w+-]+(?:[.@][\w+-]+)+(?:/[\w/.-]*\w)?)"
    rf"|(?:[^\W_{UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0971-\u0dff])+|\S"
)


class Pronunciations:
    """Finds listed words and phrases in a text, in a time that does not depend on their number."""

    def __init__(self, said_of_written: Mapping[str, str]) -> None:
        self._said = {_tokens(written): said for written, said in said_of_written.items()}
        self._most_tokens = max(map(len, self._said), default=0)

    def __len__(self) -> int:
        return len(self._said)

    def overlaid(self, entries: Iterable[tuple[str, str]]) -> "Pronunciations":
        """These and the entries, which win where both have a word."""
        both = Pronunciations(dict(entries))
        # An entry in lower case also stands for the word with capitals.
        kept = {
            written: said
            for written, said in self._said.items()
            if tuple(token.lower() for token in written) not in both._said
        }
        both._said = kept | both._said
        both._most_tokens = max(both._most_tokens, self._most_tokens)
        return both

    def edits(self, text: str) -> Iterator[Edit]:
        """The longest entry at each place. One in lower case also matches capitals."""
        found = list(_TOKEN.finditer(text)) if self._said else []
        exact = tuple(_normal(token[0]) for token in found)
        lower = tuple(token.lower() for token in exact)
        first = 0
        while first < len(found):
            for end in range(min(first + self._most_tokens, len(found)), first, -1):
                if said := self._said.get(exact[first:end]) or self._said.get(lower[first:end]):
                    # A name keeps its capital, by which the rules know that "Dr." is a title.
                    said = said[0].upper() + said[1:] if exact[first][0].isupper() else said
                    yield Edit(found[first].start(), found[end - 1].end(), said)
                    break
            first = end


def _normal(token: str) -> str:
    return unicodedata.normalize("NFC", token).replace("\u2019", "'")


def _tokens(written: str) -> tuple[str, ...]:
    return tuple(map(_normal, _TOKEN.findall(written)))


NO_PRONUNCIATIONS = Pronunciations({})


def read_pronunciations(path: str) -> Pronunciations:
    """Load a pronunciation file. Raises `StartupError`, which names the line at fault."""
    name = f"--pronunciations {path}"
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise StartupError(f"{name} is larger than {_MAX_FILE_BYTES >> 20} MiB.")
        text = data.decode("utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise StartupError(f"{name} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{name}, line {line}: This is not UTF-8. Save it as that.") from None
    except ValueError as error:
        remedy = 'Write each entry once, in quotes: "Nguyen" = "win".'
        raise StartupError(f"{name} is not valid TOML: {error}. {remedy}") from None
    except RecursionError:
        raise StartupError(f"{name} is nested too deeply. It needs only [words].") from None
    for key, problem in _problems(document):
        raise StartupError(f"{name}, line {_line_of(key, text)}: {problem}")
    return Pronunciations(document.get("words", {}))


def _problems(document: dict[str, Any]) -> Iterable[tuple[str, str]]:
    """Each fault, with the key that has it."""
    version, words = document.get("version"), document.get("words", {})
    if type(version) is not int or version != VERSION:
        yield "version", f"The file must start with `version = {VERSION}`."
    for key in document:
        if key != "version" and (key != "words" or not isinstance(words, dict)):
            yield key, f"{key!r:.80} must be an entry below a line that says [words]."
    for written, said in words.items():
        if isinstance(said, dict):
            yield written, f"Put quotes round the written word {written!r:.80} if it has a dot."
        if fault := entry_fault(written, said):
            yield written, fault


def entry_fault(written: str, said: object) -> str | None:
    if not written.strip() or len(written) > _MAX_WRITTEN_CHARS:
        return f"A written word must have 1 to {_MAX_WRITTEN_CHARS} characters."
    if not isinstance(said, str) or not said.strip() or len(said) > _MAX_SAID_CHARS:
        return f"{written!r} needs 1 to {_MAX_SAID_CHARS} characters to say, in quotes."
    return None


def _line_of(key: str, text: str) -> int:
    """tomllib keeps no positions, so this finds where the key is written."""
    found = re.search(rf"""(?m)^[ \t\[]*(["']?){re.escape(key)}\1[ \t]*[=.\]]""", text)
    return text.count("\n", 0, found.start()) + 1 if found else 1
