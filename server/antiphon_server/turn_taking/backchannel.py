"""The short list of assents and hums that let a reply go on. Any other word interrupts it."""

import re

# "Really", "huh", "uh" and "I know" are left out: they may ask for an answer, or begin a turn.
_BACKCHANNELS = (
    # Hums.
    *("mm", "mmm", "hm", "hmm", "mhm", "mhmm", "uh huh", "um", "um hum", "oh", "ah", "aha", "ooh"),
    # Understanding.
    *("okay", "ok", "all right", "alright", "i see", "got it", "gotcha", "understood"),
    *("makes sense", "go on"),
    # Agreement.
    *("yes", "yeah", "yep", "yup", "right", "sure", "true", "correct", "exactly", "absolutely"),
    *("of course", "that's right"),
    # Approval. "Fine" is left out, because a recogniser also writes it for "five".
    *("good", "great", "nice", "cool", "lovely", "perfect", "excellent", "brilliant", "awesome"),
    *("wow", "sounds good"),
    # German, French, Spanish, Japanese and Chinese.
    *("ja", "genau", "oui", "d'accord", "s\u00ed", "vale", "claro"),
    *("\u306f\u3044", "\u3046\u3093", "\u597d", "\u597d\u7684", "\u5bf9", "\u55ef"),
)
_ONLY_BACKCHANNELS = re.compile(f"(?:(?:{'|'.join(_BACKCHANNELS)}) )+")
# "Mm-mm" is one word, which means no.
_WORD = re.compile(r"m+-m+\b|[^\W_]+(?:'[^\W_]+)*")
# A recogniser may describe a sound, as in "[coughs]".
_DESCRIPTION = re.compile(r"\[.*?\]|\(.*?\)|\*.*?\*")


def _words(transcript: str) -> list[str]:
    return _WORD.findall(_DESCRIPTION.sub(" ", transcript.lower().replace("\u2019", "'")))


def has_words(transcript: str) -> bool:
    return bool(_words(transcript))


def is_backchannel(transcript: str) -> bool:
    """True if it has words, and they only show that the caller is listening."""
    return bool(_ONLY_BACKCHANNELS.fullmatch(" ".join(_words(transcript)) + " "))
