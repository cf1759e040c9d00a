"""Which numbers in one text are taken for a card's."""

import pytest

from antiphon_server.records.cards.numbers import find_numbers
from antiphon_server.records.cards.watch import CardWatch


@pytest.mark.parametrize(
    ("text", "digits"),
    [
        ("forty-one eleven", "4111"),
        ("Four, double one; triple zero.", "411000"),
        ("four thousand one hundred and eleven, forty-two hundred", "41114200"),
        ("five oh five, twenty, ninety nine", "5052099"),
        ("oh, someone often phones at 10:30 on 2026-03-01 about an mp3", ""),
        ("one and two", "12"),
        ("vier zwo null, quatre un, cuatro uno, quattro due", "420414142"),
        ("卡号是四幺幺零，\u0664\u0662 \uff14\uff12", "41104242"),  # noqa: RUF001
    ],
)
def test_digits_are_read_from_figures_and_words(text, digits):
    assert "".join(number.digits for number in find_numbers(text)) == digits


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("It is 4111111111111111.", "It is ****************."),
        ("3782-822463-10005 ok", "****-******-***** ok"),
        ("5555 5555 5555 4444 12 27, at 5", "**** **** **** **** ** **, at 5"),
        ("41, 4242 4242 4242 4242", "**, **** **** **** ****"),
        ("4242, then 4242, um, 4242 and last 4242", "****, then ****, um, **** and last ****"),
        ("forty-two " * 8, "** " * 8),
        ('{"pan":"x6011111111111117","amount":25}', '{"pan":"x****************","amount":25}'),
        ("pan=+4111111111111111", "pan=+****************"),
        ("My card is 4111 1111 1111 112", "My card is **** **** **** ***"),
    ],
)
def test_a_card_number_is_masked(text, stored):
    assert CardWatch().mask(text, 0) == stored


@pytest.mark.parametrize(
    "text",
    [
        "Order 4111 1111 1111 1112 has shipped.",
        "Call +44 20 7946 0958 after five.",
        "The caller's number is +4915112345678, or +49 151 12345678.",
        "Ask for their insurance card. They are calling from +442079460958.",
        "Put 25 dollars on my card ending 4242.",
        '{"at": 1767139353123, "score": 0.4111111111111111}',
        "Free: 2026-03-01 09:00, 2026-03-01 09:30, 2026-03-02 14:00, 2026-03-04 11:15",
        '[{"seat": 41, "row": 11, "a": 11, "b": 11, "c": 11, "d": 11, "e": 11, "f": 11}]',
    ],
)
def test_another_number_is_left_alone(text):
    assert CardWatch().mask(text, 0) == text
