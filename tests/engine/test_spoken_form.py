"""What a voice is given for what a model writes, when the text comes a character at a time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from antiphon_engine.text.clauses import ClauseSplitter, is_speakable
from antiphon_engine.text.reading.spoken_form import spoken_form


def said(text, locale="en-US"):
    splitter, before, spoken = ClauseSplitter(), "", []
    for clause in [c for character in text for c in splitter.push(character)] + splitter.flush():
        spoken.append(spoken_form(clause, locale, before).text)
        before += clause
    return " ".join(filter(is_speakable, spoken))


def pairs(table):
    return [line.replace("\\n", "\n").split(" => ") for line in table.strip().splitlines()]


MONEY = """
$19.99 => nineteen dollars and ninety-nine cents
$1, $0.05 or $1,250.50 => one dollar, five cents or one thousand two hundred fifty dollars and fifty cents
£3.01 or €20.00 or 5 EUR => three pounds and one penny or twenty euros or five euros
$2.5 million or $3M or $50k => two point five million dollars or three million dollars or fifty thousand dollars
a $5 fee => a five dollar fee
$10/month => ten dollars per month
-$5 => minus five dollars
$0.002 => zero point zero zero two dollars
"""  # noqa: E501
DATES_AND_TIMES = """
7:00 => seven o'clock
7:05 PM or 9am or 17:00 => seven oh five PM or nine AM or seventeen hundred
At 5 p.m. Then go. => At five PM. Then go.
03/04/2026 => March fourth, twenty twenty-six
25/12/2026 => December twenty-fifth, twenty twenty-six
2026-03-04 => March fourth, twenty twenty-six
March 4, 2026 it is => March fourth, twenty twenty-six it is
Wed, Feb 18 => Wednesday, February eighteenth
in 2:00:35 => in two hours thirty-five seconds
Tue, Mar. 3 => Tuesday, March third
4 March 2026 => the fourth of March twenty twenty-six
due 12/25 => due December twenty-fifth
It expires 09/27 => It expires September twenty-seven
in 1984 or the '90s => in nineteen eighty-four or the nineties
1984 is when. In 1850 prices rose. => nineteen eighty-four is when. In eighteen fifty prices rose.
as of 11/30 or Fri, 1/16 => as of November thirtieth or Friday, January sixteenth
cut by 1/3 => cut by one third
by 1500 people => by one thousand five hundred people
"""
RANGES_AND_UNITS = """
3-5 days => three to five days
9am\u20135pm Mon-Fri => nine AM to five PM Monday to Friday
$10-20 or 10-20% => ten to twenty dollars or ten to twenty percent
May-Sept or Jan to Mar => May to September or January to March
June 3-5 => June third to fifth
500-1000 units => five hundred to one thousand units
10 - 4 = 6 => ten minus four equals six
-5°C or 1 kg or 100 km/h => minus five degrees Celsius or one kilogram or one hundred kilometers per hour
a 5 kg bag => a five kilogram bag
1 1/2 tsp or ¾ => one and a half teaspoons or three quarters
12 ft x 15 ft, 180 sq. ft. in all => twelve feet by fifteen feet, one hundred eighty square feet in all
What is 10 - 4? Or 5 x 3? => What is ten minus four? Or five times three?
5 ft 6 in tall, 5 in all => five feet six inches tall, five in all
√144 => the square root of one hundred forty-four
a 60/40 split => a sixty-forty split
5'10" => five foot ten
4.5/5 and 24/7 => four point five out of five and twenty-four seven
the 21st 30-day trial => the twenty-first thirty-day trial
"""  # noqa: E501
IDENTIFIERS = """
order 472915 => order four seven two nine one five
Your code is: **4821** => Your code is: four eight two one
Order #5100 => Order number five one zero zero
a card ending in 2024 => a card ending in two zero two four
card ending 5518 expires => card ending five five one eight expires
The last four of it are 4410 => The last four of it are four four one zero
5W-30 oil => five W, thirty oil
order 250 boxes => order two hundred fifty boxes
12000 miles => twelve thousand miles
No. 5? No. It is 007. => number five? No. It is zero zero seven.
ABC-12345 => A, B C, one two three four five
seat 12A or gate B7 or 4A. => seat twelve A, or gate B seven or four A.
(415) 555-2671 => four one five, five five five, two six seven one
1-800-555-0199 => one, eight hundred, five five five, zero one nine nine
+44 20 7946 0958 => plus four four, two zero, seven nine four six, zero nine five eight
call 555-2671 ext. 204 => call five five five, two six seven one extension two zero four
Press * or dial *67 or *now* => Press star or dial star sixty-seven or now
The total is 83368 => The total is eighty-three thousand three hundred sixty-eight
dial 911 => dial nine one one
123 Main St., Apt 4B, Springfield, IL 62704 => one twenty-three Main Street, Apartment four B, Springfield, Illinois six two seven zero four
"""  # noqa: E501
NAMES = """
Henry VIII and World War II => Henry the eighth and World War two
Elizabeth I of England => Elizabeth the first of England
Dr. Li of St. Louis => Doctor Li of Saint Louis
R&D, e.g. C++ => R and D, for example C plus plus
"""
MARKUP = r"""
Great! 😀 Done 👍🏽 👨‍👩‍👧 🇫🇷. => Great! Done.
See [our page, here](https://example.com/a_(b)?x=1,2). => See our page, here.
![A cat](cat.png) => A cat
https://www.example.com/help/returns. => example dot com slash help slash returns.
At https://shop.example.com/o/8f3a9c?id=4&x=y, now => At shop dot example dot com, now
jo.doe2@example.co.uk => jo dot doe two at example dot co dot uk
## Steps\n1. **Open** `it`\n- _Close_ it\n--- => Steps one, Open it Close it
| Plan | Price |\n|---|---|\n| Pro | $5 | => Plan, Price Pro, five dollars
```sh\nmake run\n``` => make run
Tokyo (東京) says 你好，世界 or привет today => Tokyo says or today
Café, naïve and Nguyễn => Café, naïve and Nguyễn
"""  # noqa: RUF001


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        pair
        for table in (MONEY, DATES_AND_TIMES, RANGES_AND_UNITS, IDENTIFIERS, NAMES, MARKUP)
        for pair in pairs(table)
    ],
)
def test_english(written, spoken):
    assert said(written) == spoken


@pytest.mark.parametrize(
    "text",
    [
        "He sat. The sun. May I? Jan and Mar wed.",
        "The part I ordered is in. Tell Mary I called.",
        "It is in the US, OK? Malcolm X wears XL.",
        "Well, it's a so-so, one-off (really) thing!",
    ],
)
def test_ordinary_words_are_left_alone(text):
    assert said(text) == text


@pytest.mark.parametrize(
    ("locale", "written", "spoken"),
    [
        ("en-GB", "03/04/2026", "the third of April, twenty twenty-six"),
        ("de-DE", "**19,99 €** 😀", "neunzehn Euro neunundneunzig Cent"),
        ("de", "Bis am 3. Mai um 14:30 Uhr", "Bis am dritten Mai um vierzehn Uhr dreißig"),
        ("fr-FR", "à 14h30", "à quatorze heures trente"),
        ("ru-RU", "Путь 22 км 你好", "Путь двадцать два километра"),
        ("zh-CN", "你好 OK", "你好 OK"),
        ("zu", "**3**", "3"),
    ],
)
def test_other_languages(locale, written, spoken):
    assert said(written, locale) == spoken


@pytest.mark.parametrize("lead_words", range(14, 21))
def test_the_cap_on_a_clause_splits_no_number_and_no_link(lead_words):
    lead = "word " * lead_words
    link = f"[this](https://example.com/{'a1' * 200})"
    assert said(f"{lead}(415) 555-2671 or $2.5 million by March 4 at {link} now") == (
        f"{lead}four one five, five five five, two six seven one or two point five million dollars "
        "by March fourth at this now"
    )


SCRAPS = [
    *"017$€%-/:.,()[]*#+x'\"AIVmsk\u0663½²  \n😀\ud800",
    *("12", "00", "30", "2026", "9" * 15, "St", "May", "Sept", "pm", "th", "a.com"),
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(SCRAPS), min_size=1, max_size=10).map("".join))
def test_any_text_is_read_and_mapped_back(written):
    text, ends = spoken_form(written, "en-US")
    assert not any(character.isdecimal() for character in text)
    assert len(ends) == len(written) and list(ends) == sorted(ends)
    assert ends[-1] >= len(text)
