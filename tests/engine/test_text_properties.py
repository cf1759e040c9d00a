"""What holds for any text, in clause splitting and reading aloud. The examples are seeded."""

import re
import string
import sys
import unicodedata

import pytest
import spokenform
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon_engine.text.clauses import MAX_CLAUSE_CHARS, ClauseSplitter
from antiphon_engine.text.reading.english.numbers import number
from antiphon_engine.text.reading.other_languages import MAX_PIECE_CHARS
from antiphon_engine.text.reading.spoken_form import spoken_form

SEEDED = settings(max_examples=300, deadline=None, derandomize=True)
SCRAPS = [
    *"017$€%-/:.,()[]*#+x'\"AIVmsk\u0663½²  \n😀\ud800",
    *("12", "00", "30", "2026", "9" * 15, "St", "May", "Sept", "pm", "th", "a.com", "www."),
]
JOINTS = [*"/*#_`~^|\\[]()<>=+&@x-:; \u200b\u00ad\u2013😀", "**", "__", "~~", ", ", " - ", "<b>"]
texts = st.lists(st.sampled_from(SCRAPS), min_size=1, max_size=12).map("".join)


def clauses_of(text, chunk_chars):
    splitter = ClauseSplitter()
    starts = range(0, len(text), chunk_chars)
    return [
        c for at in starts for c in splitter.push(text[at : at + chunk_chars])
    ] + splitter.flush()


@SEEDED
@given(texts, st.integers(1, 40), st.integers(5, 300))
def test_the_clauses_join_to_the_text_and_are_short(scrap, repeats, chunk_chars):
    clauses = clauses_of(scrap * repeats, chunk_chars)
    assert "".join(clauses) == scrap * repeats
    assert all(len(clause) <= MAX_CLAUSE_CHARS + 1 or "www." in clause for clause in clauses)


@SEEDED
@given(texts)
def test_any_text_is_read_and_mapped_back(written):
    text, ends = spoken_form(written, "en-US")
    assert not any(character.isdecimal() for character in text)
    assert len(ends) == len(written) and list(ends) == sorted(ends)
    assert ends[-1] >= len(text)


@SEEDED
@given(
    st.sampled_from(["", "order ", "It is ", "$"]),
    st.lists(st.tuples(st.integers(1, 99_999).map(str), st.sampled_from(JOINTS)), max_size=4),
    st.sampled_from(["", " mg", " days", "%"]),
)
def test_no_digit_is_lost_or_joined(lead, numbers, tail):
    """Each number is said whole or digit by digit, and no other number is said."""
    written = lead + "".join(map("".join, numbers)) + tail
    names = {word for n in (*range(100), 100, 1000) for word in _words(number(str(n)))}
    said = [word for word in _words(spoken_form(written, "en-US").text) if word in names]
    forms = (f"(?:{' '.join(_words(number(n)))} |{' '.join(map(number, n))} )" for n, _ in numbers)
    assert re.fullmatch("".join(forms), "".join(f"{word} " for word in said))


@settings(SEEDED, max_examples=100)
@given(st.lists(st.tuples(st.text("dfgjkwz", min_size=2), st.sampled_from(JOINTS)), max_size=5))
def test_no_letter_is_lost(words):
    said = iter(spoken_form("".join(map("".join, words)), "en-US").text)
    assert all(letter in said for word, _ in words for letter in word)


def symbols(category, codes=range(0x80, 0x2C00)):
    return [c for c in map(chr, codes) if unicodedata.category(c) == category]


@pytest.mark.parametrize(
    ("written", "marks"),
    [
        ("Type ({}) now", set(string.punctuation) - set("()")),
        ("Type 5 {} 6 now", [*"#$%&*+/<=>@\\^~!?_-", *symbols("Sc"), *symbols("Sm")[::9]]),
        ("Tap the {} icon", symbols("So", [*range(0x2190, 0x2C00, 19), 0x1F512])),
    ],
    ids=["punctuation", "signs", "pictures"],
)
def test_a_symbol_that_is_meant_is_given_a_name(written, marks):
    """eSpeak says nothing for most symbols, so none may be left to it."""
    without = len(_words(spoken_form(written.format(""), "en-US").text))
    said = {mark: spoken_form(written.format(mark), "en-US").text for mark in marks}
    assert [mark for mark, text in said.items() if len(_words(text)) <= without] == []


def _words(text):
    return re.findall("[a-z]+", text)


def work_of(text, locale):
    """Calls made, with each one on a string weighed by that string's length."""
    work = 0

    def count(frame, event, function):
        nonlocal work
        if event == "c_call":
            owner = getattr(function, "__self__", None)
            work += 1 + (len(owner) if isinstance(owner, str) else 0)
        elif event == "call" and isinstance(splitter := frame.f_locals.get("self"), ClauseSplitter):
            work += len(getattr(splitter, "_text", ""))

    sys.setprofile(count)
    try:
        for clause in clauses_of(text, len(text)):
            spoken_form(clause, locale)
    finally:
        sys.setprofile(None)
    return work


@pytest.mark.parametrize("scrap", ["😀", "1,", "Mr. ", "*", "a.", "It is $5. "])
def test_ten_times_the_text_is_about_ten_times_the_work(scrap):
    text = scrap * (1000 // len(scrap))
    work_of(text, "en-US")  # fills the caches
    assert work_of(10 * text, "en-US") < 12 * work_of(text, "en-US")


@pytest.mark.parametrize(
    "text", ["www.example.de," + "1," * 980, "1 " * 700, "um 12 Uhr geht es los " * 99]
)
def test_the_library_gets_only_short_pieces_and_each_of_them_once(text, monkeypatch):
    pieces, prepare = [], spokenform.prepare
    monkeypatch.setattr(
        spokenform, "prepare", lambda piece, **how: pieces.append(piece) or prepare("1", **how)
    )
    text = f"Um 3 Uhr{' und' * 50} {text}"
    spoken_form(text, "de")
    assert 0 < sum(map(len, pieces)) <= len(text)
    assert max(len(re.findall(r"\d+", piece)) for piece in pieces) <= 16
    assert max(map(len, pieces)) <= MAX_PIECE_CHARS
    assert max(len(word) for piece in pieces for word in piece.split()) <= 32
