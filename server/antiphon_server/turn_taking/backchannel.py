"""Judges from its words whether a short utterance over a reply asks for the reply to stop."""

import re

_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")
# Recognisers spell a hum, a sigh or a cough in many ways, and may put a description in brackets.
_DESCRIPTION = re.compile(r"\[.*?\]|\(.*?\)|\*.*?\*")
_MURMUR = re.compile(r"[eu]*h*m+|h+|[aeou]+h+|er+m*|ahem|ugh|\u55ef+")
_ASSENT = re.compile(
    r"y[ea]+[hy]?|yes|y[eu]p|o?k(ay)?|right|alright|sure|true"
    r"|good|great|cool|nice|wow|exactly|indeed|ja|genau|oui|d'accord|s[i\u00ed]|vale|claro"
    r"|\u306f\u3044|\u3046\u3093|\u597d\u7684?|\u5bf9"
)
# "Mm-hm" and "uh-huh" are also misheard as words with no other consonant, such as "I'm home".
_HUM = re.compile(r"[aeiou']*([hm][aeiou']*)+")
# And, when nothing else was said, as "and home", "I'm held" or "bye".
_MISHEARD_HUM = re.compile(r"\W*([aiou]'?[mn]d?\W*h[aeiou]+[lmn]+(e|e?d|ds|g)?|bye)\W*")
_ASSENTING_PHRASE = re.compile(r"\b(i see|got it|all right|go on|of course|m+\W+h+m+|uh\W+huh)\b")
# These count even where the reply has just said them too. "Uh-uh" is a no.
_OBJECTION = re.compile(r"\b(no|stop|wait|weight|uh\W+uh)\b")


def _plain(transcript: str) -> str:
    spoken = _DESCRIPTION.sub(" ", transcript.lower().replace("\u2019", "'"))
    return _ASSENTING_PHRASE.sub("yes", spoken)


def _words(transcript: str, echoed: str) -> list[str]:
    not_the_callers = set(_WORD.findall(_plain(echoed)))
    words = _WORD.findall(_plain(transcript))
    return [word for word in words if word not in not_the_callers and not _MURMUR.fullmatch(word)]


def has_words(transcript: str, echoed: str = "") -> bool:
    """`echoed` is text of the reply that the microphone may have picked up."""
    return bool(_words(transcript, echoed))


def takes_the_turn(transcript: str, echoed: str = "") -> bool:
    """False for a murmur, and for words that only show that the caller is listening."""
    if _OBJECTION.search(_plain(transcript)):
        return True
    if _MISHEARD_HUM.fullmatch(_plain(transcript)):
        return False
    return not all(_ASSENT.fullmatch(w) or _HUM.fullmatch(w) for w in _words(transcript, echoed))
