"""What a voice is given for what a model writes, when the text comes a character at a time."""

import pytest
from piper.phonemize_espeak import EspeakPhonemizer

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
$1, $0.05 or $1,250.50 => one dollar, zero dollars and five cents or one thousand two hundred fifty dollars and fifty cents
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
25/12/2026 or 12/25/2026 => December twenty-fifth, twenty twenty-six or December twenty-fifth, twenty twenty-six
2026-03-04 => March fourth, twenty twenty-six
March 4, 2026 it is => March fourth, twenty twenty-six it is
Wed, Feb 18 => Wednesday, February eighteenth
Tue, Mar. 3 => Tuesday, March third
Ask Dr. Thu Nguyen for Dec. => Ask Doctor Thu Nguyen for Dec.
on Thu at noon or Thu, Dec 4 => on Thursday at noon or Thursday, December fourth
in 1984 or the '90s => in nineteen eighty-four or the nineties
by 1500 people => by one thousand five hundred people
"""  # noqa: E501
RANGES_AND_UNITS = """
3-5 days => three to five days
2 party rooms or 2 twenty-minute walks => two party rooms or two, twenty-minute walks
9am\u20135pm Mon-Fri => nine AM to five PM Monday to Friday
$10-20 or 10-20% => ten to twenty dollars or ten to twenty percent
May-Sept or Jan to Mar => May to September or January to March
June 3-5 => June third to fifth
500-1000 units => five hundred to one thousand units
-5°C or 1 kg or 100 km/h => minus five degrees Celsius or one kilogram or one hundred kilometers per hour
a 5 kg bag => a five kilogram bag
1 1/2 tsp or ¾ => one and one half teaspoons or three quarters
12 ft, 180 sq. ft. in all => twelve feet, one hundred eighty square feet in all
5/325 mg or 15 mg/kg/day => five slash three hundred twenty-five milligrams or fifteen milligrams per kilogram per day
√144 or 10⁶ m² => the square root of one hundred forty-four or ten to the power of six square meters
5'10" => five foot ten
the 21st 30-day trial => the twenty-first thirty-day trial
"""  # noqa: E501
AMBIGUOUS = r"""
You got 11/15 correct => You got eleven slash fifteen correct
due 12/25, 30/70 or 1/3 => due twelve slash twenty-five, thirty slash seventy or one slash three
03/04/2026 => zero three slash zero four slash two thousand twenty-six
12345 in savings => twelve thousand three hundred forty-five in savings
1950 points => one thousand nine hundred fifty points
raised 5m or 250k in 30s => raised five M or two hundred fifty K in thirty S
2**10 or 5 * 3 or 5 x 3 => two star star ten or five star three or five times three
PIN 12*34# => PIN twelve star thirty-four hash
10 - 4 or 9-5 or Step 1 - 5 days => ten dash four or nine dash five or Step one dash five days
16:9 in 2:00:35 => sixteen colon nine in two colon zero zero colon thirty-five
`12`34, 1_000, a[0] or 1,2 => twelve, thirty-four, one underscore zero zero zero, a zero or one comma two
20 5 mg tablets => twenty, five milligrams tablets
0.92 EUR => zero euros and ninety-two cents
45 W. Lake, UTC-5, an A- or 6 → 7 => forty-five W. Lake, U.T.C minus five, an A, minus or six arrow seven
Press "1" for 4" x 6" => Press "one" for four inches times six inches
It is 3704 0044 0532 => It is three seven zero four, zero zero four four, zero five three two
Press '1' for 8' x 9' => Press 'one' for eight feet times nine feet
3rd-5th, not 20-118734 => third to fifth, not twenty dash one hundred eighteen thousand seven hundred thirty-four
Run ./go or .env => Run dot slash go or dot env
3x - 4 => three X dash four
rm -r C:\Temp => rm dash r C: backslash Temp
"""  # noqa: E501
IDENTIFIERS = """
order 472915 => order four seven two nine one five
Your code is: **4821** => Your code is: four eight two one
Order #5100 => Order number five one zero zero
a card ending in 2024 => a card ending in two zero two four
card ****5518 => card star star star star five five one eight
5W-30 oil => five W dash three zero oil
Item no. 5? No. It is 007. => Item number five? No. It is zero zero seven.
ABC-12345 => A, B C dash one two three four five
seat 12A or gate B7 or 4A. => seat twelve A, or gate B seven or four A.
(415) 555-2671 => four one five, five five five, two six seven one
1-800-555-0199 => one, eight hundred, five five five, zero one nine nine
+44 20 7946 0958 => plus four four, two zero, seven nine four six, zero nine five eight
call 555-2671 ext. 204 => call five five five, two six seven one extension two zero four
Press * or dial *67 or *now* => Press star or dial star sixty-seven or now
call 911 or 988 => call nine one one or nine eight eight
rooms, room 101, 102 and 203 => rooms, room one zero one, one zero two and two zero three
12 Main St., Apt 4B, Springfield, IL 62704 => twelve Main Street, Apartment four B, Springfield, I L six two seven zero four
"""  # noqa: E501
NAMES = """
IV fluids for stage IV => I-V fluids for stage four
Henry VIII and World War II => Henry eight and World War two
C-A-R-L-A or A N A. => C, A, R, L, A, or A, N, A.
plan A is a plan => plan A, is a plan
Dr. Li of St. Louis => Doctor Li of St Louis
R&D, e.g. C++ => R and D, for example C plus plus
"""
NO_GUESSES = """
two 250 mg tablets or 20 one-hour calls => two, two hundred fifty milligram tablets or twenty, one-hour calls
Send $25 to 3 friends => Send twenty-five dollars to three friends
$1-2M or $1 to 2 million or HK$5 => one to two million dollars or one to two million dollars or HK five dollars
€18,50 or 1.234,56 € => eighteen euros and fifty cents or one thousand two hundred thirty-four euros and fifty-six cents
10 000 or 20 1/2 => ten thousand or twenty and one half
$20/m => twenty dollars slash m
your 401(k) => your four zero one K
a ratio of 1:20 or 5:00 remaining => a ratio of one colon twenty or five colon zero zero remaining
The remaining slot is 9:00 => The remaining slot is nine o'clock
a 9:09 pace or 11¢ per kWh => a nine oh nine pace or eleven cents per kilowatt hour
Room 4-12 or call 2-3 days before => Room four dash twelve or call two to three days before
1-800-FLOWERS or 512-1024 MB => one, eight hundred-FLOWERS or five hundred twelve to one thousand twenty-four megabytes
415\u2013555\u20132671 => four one five, five five five, two six seven one
40°26'46"N => forty degrees twenty-six minutes forty-six seconds N
2'-3' or 8x10 => two feet to three feet or eight x ten
On 5 May Dr. Lee is on Main St. today => On five May Doctor Lee is on Main Street today
12 Jan 25 or on Sat. at 9am-noon => twelve January twenty-five or on Saturday at nine AM to noon
Dial #31# if you are #1 => Dial hash thirty-one hash if you are number one
Gold > Silver. Open Settings > Wi-Fi => Gold greater than Silver. Open Settings, then Wi-Fi
Fees¹ in the 70s => Fees superscript one in the seventies
Go to the ER. DO NOT EAT. Do NOT share a PIN. => Go to the E.R. DO NOT EAT. Do NOT share a PIN.
"""  # noqa: E501
MEANT_MARKS = r"""
one of ! @ # or $ => one of exclamation mark at hash or dollar sign
not ?, &, - or _. => not question mark, ampersand, dash or underscore.
a hyphen (-) or a ";" => a hyphen ( dash ) or a " semicolon "
The password is **Tq7!mZ**. => The password is capital T, Q, seven, exclamation mark, M, capital Z.
The password is case-sensitive! => The password is case-sensitive!
Run `ls *.log | wc` or `a[0]` => Run ls star dot log pipe wc or a open square bracket zero close square bracket
(3 + 4) * 2 (in all) => open bracket three plus four close bracket star two (in all)
5! = 120 => five exclamation mark equals one hundred twenty
$100 - $20 = $80 => one hundred dollars minus twenty dollars equals eighty dollars
x² - 4x or 3-5 = -2 => x squared minus four X or three dash five equals minus two
A-Z or (a) this => A, dash Z or A, this
j***@example.com or ***-**-6789 => j star star star at example dot com or star star star star star six seven eight nine
a 5* hotel or *only 5* => a five star hotel or only five
~~$60~~ $40 => sixty dollars, crossed out, forty dollars
- [x] ID\n- [ ] Bill => checked, ID unchecked, Bill
| Wi-Fi | ✅ |\n| Pets | ❌ | => Wi-Fi, check mark Pets, cross mark
✅ Meals\n❌ Pets => Meals cross mark, Pets
Tap ⚙️ or the 🔒 icon in the ☀️ light: 🎉 => Tap gear or the lock icon in the light:
4★ or ★★★★☆ => four stars or four out of five stars
⌘ + Q or ▼ 3% or JFK ➡️ CPH => command plus Q or down arrow three percent or JFK arrow CPH
₽5 or ⅜" or 1½-2 or ② => ruble sign five or three eighths inches or one and one half to two or two
It is ____. => It is blank.
"""  # noqa: E501
MARKUP = r"""
Great! 😀 Done 👍🏽 👨‍👩‍👧 🇫🇷. => Great! Done.
See [our page, here](https://example.com/a_(b)?x=1,2). => See our page, here.
![A cat](cat.png) => A cat
https://www.example.com/help/returns. => www dot example dot com slash help slash returns.
At https://shop.example.com/o?id=42, now => At shop dot example dot com slash o question mark id equals four two, now
http://localhost:8080 => localhost colon eight zero eight zero
jo.doe2@example.co.uk => jo dot doe two at example dot co dot uk
## Steps\n1. **Open** `it`\n- _Close_ it\n--- => Steps one, Open it Close it
| Plan | Price |\n|---|---|\n| Pro | $5 | => Plan, Price Pro, five dollars
```sh\nmake run\n``` => make run
Tokyo (東京) says 你好，世界 or привет today => Tokyo says or today
Café, naïve and Nguyễn => Café, naïve and Nguyễn
"""  # noqa: RUF001, E501


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        pair
        for table in (
            MONEY,
            DATES_AND_TIMES,
            RANGES_AND_UNITS,
            AMBIGUOUS,
            IDENTIFIERS,
            NAMES,
            NO_GUESSES,
            MEANT_MARKS,
            MARKUP,
        )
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
        "It is in the US, OK? Malcolm X wears a MIX.",
        "Well, it's a so-so, one-off (really) thing!",
    ],
)
def test_ordinary_words_are_left_alone(text):
    assert said(text) == text


@pytest.mark.parametrize(
    ("locale", "written", "spoken"),
    [
        ("de", "11/15 richtig, 5m, 12*34 und 3 kg", "11/15 richtig, 5m, 12*34 und drei Kilogramm"),
        ("es", "Llame al 030 1234", "Llame al 0 3 0, 1 2 3 4"),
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


@pytest.mark.parametrize(
    ("written", "sounds", "count"),
    [
        ("IV fluids, ii, XIX or Henry VIII", "ɹˌoʊmən", 0),
        ("C-A-R-L-A is in seat 12A or on plan A now", "ˈeɪ", 4),  # noqa: RUF001
        ("the ER or the ICU", "jˈuː", 1),  # noqa: RUF001
        ("GPA is up at LAX, on UA or at the ATM's door", "eɪ", 4),  # noqa: RUF001
        ("the ER's door", "dˈɑːt", 0),  # noqa: RUF001
        ("A/C, a.li@b.org or the password is x9za now", "eɪ", 3),  # noqa: RUF001
        ("2**10 or 12*34#", "stˈɑːɹ", 3),  # noqa: RUF001
    ],
)
def test_espeak_says_what_the_rules_mean(written, sounds, count):
    sentences = EspeakPhonemizer().phonemize("en-us", said(written))
    assert "".join(map("".join, sentences)).count(sounds) == count
