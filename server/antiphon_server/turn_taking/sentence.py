"""Where sentences end: whether a caller has finished one, and which of a reply's is playing."""

import re

from antiphon_server.turn_taking.dictation import is_dictating

# Latin, Chinese and Japanese, Devanagari, Arabic and Urdu.
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")
_SENTENCE_ENDS = (".", "!", "\u3002", "\uff01", "\u0964", "\u06d4", *_QUESTION_MARKS)
# A Latin mark ends a sentence only before a space, so that "9.30" does not.
_SENTENCE_BREAK = re.compile(r"[.!?][\"')\u201d\u2019]*\s+|[\u3002\uff01\uff1f\u0964\u06d4\u061f]")
_TRAILING_OFF = ("...", "\u2026")
_CLOSERS = " \n\"')\u201d\u2019\u00bb\u300d"
# Only the end matters, and a turn may be an hour long.
_TAIL_CHARS = 80

# Recognisers put a full stop after anything, so the last word has a say too. These are English.
_NEVER_LAST = re.compile(
    r"an?|the|my|your|our|their|its|and|but|or|because|if|than|whether|although|unless"
    r"|i'm|i've|i'll|i'd|very|mrs?|dr|um+|uh+|erm"
    r"|nor|whose|whereas|until|every|such|he's|she's|we're|they're|we've|we'll|you're"
)
_LAST_ONLY_IN_QUESTIONS = re.compile(
    r"of|to|with|for|from|at|into|onto|upon|about|as|i|he|she|we|they|who|which"
)
# Whole answers, after which recognisers often put no mark at all.
_SHORT_ANSWER = re.compile(
    r"yes|yeah|yep|no|nope|ok|okay|sure|right|correct|exactly|great|good|fine|perfect|sorry"
    r"|thanks|thank you|hello|hi|hey|(good)?bye|stop|wait|cancel|help|repeat|continue|next"
    r"|agent|operator|ja|nein|danke|hallo|oui|non|merci|bonjour|gracias|hola"
)

_LAST_SENTENCE = re.compile(r"[^.!?]*[.!?]*$")
# A lone word, a condition with no main clause, or a subject with no verb. Each can be an answer.
_FRAGMENT = re.compile(
    r"(and |but |so )?([a-z]+|(if|when|while|although|though|since|as|after|before)\b[^,]*"
    r"|(the|an?|my|your|his|her|our|their|this|these|those|in|on|at)( [\w-]+){1,2})\."
)


def follows_question(played: str, unplayed: str) -> bool:
    """Whether a reply has asked something, up to the end of the sentence that is playing."""
    end = _SENTENCE_BREAK.search(played[-1:] + unplayed + " ")
    said = played + unplayed[: end.end() if end else None]
    return any(mark in said for mark in _QUESTION_MARKS)


def is_last_sentence(unplayed: str) -> bool:
    """Whether what is left of a reply is no more than one sentence."""
    return len(list(filter(str.strip, _SENTENCE_BREAK.split(unplayed.rstrip(_CLOSERS))))) <= 1


def last_question(said: str) -> str:
    """The sentence that ends what was said, if it asks for something."""
    found = _LAST_SENTENCE.search(said.rstrip(_CLOSERS)[-2 * _TAIL_CHARS :])
    sentence = found.group() if found else ""
    return sentence if sentence.endswith(_QUESTION_MARKS) or "please" in sentence.lower() else ""


def sounds_finished(
    transcript: str, question: str = "", *, ends_without_falling: bool = False
) -> bool:
    """Whether the caller's words read as a whole utterance.

    `question` is what the caller was last asked.
    """
    text = transcript.rstrip(_CLOSERS)[-_TAIL_CHARS:].lstrip().replace("\u2019", "'")
    if not text or _SHORT_ANSWER.fullmatch(text.lower().rstrip(".!")):
        return True
    if text.endswith(_TRAILING_OFF) or not text.endswith(_SENTENCE_ENDS):
        return False
    last: str = ["", *re.findall(r"[\w']+", text)][-1]
    if last != "A" and _NEVER_LAST.fullmatch(last.lower()):  # But "plan A" is whole.
        return False
    if text.endswith(_QUESTION_MARKS):
        return True
    if (
        ends_without_falling
        or _LAST_ONLY_IN_QUESTIONS.fullmatch(last.lower())
        or is_dictating(text, question)
    ):
        return False
    return bool(question) or not _FRAGMENT.fullmatch(text.lower())
