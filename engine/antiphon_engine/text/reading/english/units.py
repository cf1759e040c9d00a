"""The names of currencies and units."""

import re

# In these tables a name takes "s" in the plural, unless "|" gives both of its forms.
CURRENCIES = {
    "$": ("dollar", "cent"),
    "US$": ("US dollar", "cent"),
    "C$": ("Canadian dollar", "cent"),
    "A$": ("Australian dollar", "cent"),
    "R$": ("real|reais", "centavo"),
    "\u20ac": ("euro", "cent"),
    "\u00a3": ("pound", "penny|pence"),
    "\u00a5": ("yen|yen", ""),
    "\u20b9": ("rupee", "paisa|paise"),
    "\u20a9": ("won|won", ""),
    "CHF": ("Swiss franc", "centime"),
    "CNY": ("yuan|yuan", ""),
    "MXN": ("Mexican peso", "centavo"),
}
SAME_CURRENCY = {
    "USD": "US$",
    "CAD": "C$",
    "CA$": "C$",
    "AUD": "A$",
    "AU$": "A$",
    "EUR": "\u20ac",
    "GBP": "\u00a3",
    "JPY": "\u00a5",
    "INR": "\u20b9",
}
SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
UNITS = {
    spelling: name
    for spellings, name in {
        "%": "percent|percent",
        "\u00a2": "cent",
        "\u00b0 \u00ba": "degree",
        "\u00b0C \u00baC \u2103": "degree Celsius|degrees Celsius",
        "\u00b0F \u00baF \u2109": "degree Fahrenheit|degrees Fahrenheit",
        "mm": "millimeter",
        "cm": "centimeter",
        "m": "meter",
        "km": "kilometer",
        "nm": "nanometer",
        "ft": "foot|feet",
        "yd yds": "yard",
        "mi": "mile",
        "m\u00b2 sqm": "square meter",
        "m\u00b3": "cubic meter",
        "km\u00b2": "square kilometer",
        "ft\u00b2 sqft": "square foot|square feet",
        "mcg \u00b5g \u03bcg": "microgram",
        "mg": "milligram",
        "g": "gram",
        "kg": "kilogram",
        "oz": "ounce",
        "lb lbs": "pound",
        "ml mL": "milliliter",
        "dL": "deciliter",
        "\u00b5L \u03bcL": "microliter",
        "ng": "nanogram",
        "mmol": "millimole",
        "mEq": "milliequivalent",
        "psi": "pound per square inch|pounds per square inch",
        "gal": "gallon",
        "tsp": "teaspoon",
        "tbsp Tbsp": "tablespoon",
        "ms": "millisecond",
        "s sec secs": "second",
        "min mins": "minute",
        "h hr hrs": "hour",
        "wk wks": "week",
        "mo mos": "month",
        "yr yrs": "year",
        "mph": "mile per hour|miles per hour",
        "kph": "kilometer per hour|kilometers per hour",
        "mpg": "mile per gallon|miles per gallon",
        "bpm": "beat per minute|beats per minute",
        "kB KB": "kilobyte",
        "MB": "megabyte",
        "GB": "gigabyte",
        "TB": "terabyte",
        "kbps Kbps": "kilobit per second|kilobits per second",
        "Mbps": "megabit per second|megabits per second",
        "Gbps": "gigabit per second|gigabits per second",
        "Hz": "hertz|hertz",
        "kHz": "kilohertz|kilohertz",
        "MHz": "megahertz|megahertz",
        "GHz": "gigahertz|gigahertz",
        "kW": "kilowatt",
        "MW": "megawatt",
        "kWh": "kilowatt hour",
        "mAh": "milliamp hour",
        "hp": "horsepower|horsepower",
        "dB": "decibel",
        "cal": "calorie",
        "kcal": "kilocalorie",
        "mmHg": "millimeter of mercury|millimeters of mercury",
        "MP": "megapixel",
    }.items()
    for spelling in spellings.split()
}
# Joined to a number, these may be millions or a decade.
UNITS_NEEDING_A_SPACE = ("m", "s")


def named(name: str, plural: bool) -> str:
    one, _, many = name.partition("|")
    return (many or f"{one}s") if plural else one


def any_of(*spellings: str) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))})"


CURRENCY = any_of(*CURRENCIES, *SAME_CURRENCY)
UNIT = any_of(*UNITS) + r"(?![^\W\d]|['\u2019&])"
