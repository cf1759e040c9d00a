"""Kokoro's voices. A name's first letter gives its language, and the second its sex."""

from collections.abc import Collection

from antiphon_engine.contract.engine import VoiceInfo
from antiphon_engine.contract.errors import StartupError

_SPEAKERS = {
    "af": "heart alloy aoede bella jessica kore nicole nova river sarah sky",
    "am": "adam echo eric fenrir liam michael onyx puck santa",
    "bf": "emma alice isabella lily",
    "bm": "daniel fable george lewis",
    "ef": "dora",
    "em": "alex santa",
    "ff": "siwis",
    "hf": "alpha beta",
    "hm": "omega psi",
    "if": "sara",
    "im": "nicola",
    "jf": "alpha gongitsune nezumi tebukuro",
    "jm": "kumo",
    "pf": "dora",
    "pm": "alex santa",
    "zf": "xiaobei xiaoni xiaoxiao xiaoyi",
    "zm": "yunjian yunxi yunxia yunyang",
}
PUBLISHED = tuple(f"{kind}_{name}" for kind, names in _SPEAKERS.items() for name in names.split())
# eSpeak cannot give the phonemes that the Japanese and Chinese voices learnt, so they read English.
_LOCALES = {"b": "en-GB", "e": "es-ES", "f": "fr-FR", "h": "hi-IN", "i": "it-IT", "p": "pt-BR"}
_OPENAI_NAMES = {
    # Every session starts as alloy, so it gets the best voice, and not af_alloy.
    "af_heart": "alloy",
    "am_fenrir": "ash",
    "bm_george": "ballad",
    "am_michael": "cedar",
    "af_sarah": "coral",
    "am_echo": "echo",
    "bm_fable": "fable",
    "af_bella": "marin",
    "af_nova": "nova",
    "am_onyx": "onyx",
    "af_kore": "sage",
    "af_aoede": "shimmer",
    "am_puck": "verse",
    # The names that only the Live API has.
    "am_liam": "beacon",
    "af_jessica": "bossa",
    "am_santa": "cinder",
    "af_river": "delta",
    "af_alloy": "gleam",
    "am_eric": "meridian",
    "bf_isabella": "quartz",
    "bm_lewis": "ripple",
    "af_nicole": "shida",
    "am_adam": "stone",
    "af_sky": "tempo",
    "bm_daniel": "vesper",
    "bf_emma": "willow",
}


def is_published(name: str) -> bool:
    return name in PUBLISHED or name in _OPENAI_NAMES.values()


def locale_of(name: str) -> str:
    return _LOCALES.get(name[0], "en-US") if name[1:3] in ("f_", "m_") else "en-US"


def listed(names: Collection[str], default: str | None) -> tuple[VoiceInfo, ...]:
    """The voices that a session may name.

    The default comes first, and then each language's best before its others.
    """
    rank = {name: index for index, name in enumerate(PUBLISHED)}
    voices = [
        VoiceInfo(name, locale_of(name), _OPENAI_NAMES.get(name))
        for name in sorted(names, key=lambda name: (rank.get(name, len(rank)), name))
    ]
    if default is None:
        return tuple(voices)
    if not any(default in (voice.name, voice.alias) for voice in voices):
        raise StartupError(
            f"--tts-voice {default!r} is not one of Kokoro's voices. Choose one such as "
            f"{', '.join(voice.name for voice in voices[:5])}."
        )
    return tuple(sorted(voices, key=lambda voice: default not in (voice.name, voice.alias)))
