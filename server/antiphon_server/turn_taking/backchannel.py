"""The short list of assents and hums that let a reply go on. Any other word interrupts it."""

import re

_BACKCHANNELS = (
    *("yes", "yeah", "yep", "yup", "okay", "ok", "right", "all right", "alright", "sure"),
    *("i see", "got it", "go on", "oh", "ah"),
    *("mm", "mmm", "hm", "hmm", "mhm", "mhmm", "uh huh", "um", "um hum"),
    # German, French, Spanish, Japanese and Chinese.
    *("ja", "genau", "oui", "d'accord", "s\u00ed", "vale", "claro"),
    *("\u306f\u3044", "\u3046\u3093", "\u597d", "\u597d\u7684", "\u5bf9", "\u55ef"),
)
_ONLY_BACKCHANNELS = re.compile(f"(?:(?:{'|'.join(_BACKCHANNELS)}) )+")
_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")
# A recogniser may describe a sound, as in "[coughs]".
_DESCRIPTION = re.compile(r"\[.*?\]|\(.*?\)|\*.*?\*")


def _words(transcript: str) -> list[str]:
    return _WORD.findall(_DESCRIPTION.sub(" ", transcript.lower().replace("\u2019", "'")))


def has_words(transcript: str) -> bool:
    return bool(_words(transcript))


def is_backchannel(transcript: str) -> bool:
    """True if it has words, and they only show that the caller is listening."""
    return bool(_ONLY_BACKCHANNELS.fullmatch(" ".join(_words(transcript)) + " "))
