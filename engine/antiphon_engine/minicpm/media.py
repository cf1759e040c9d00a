"""Checks a caller's voice sample and images before they go upstream. These calls block."""

import io
from dataclasses import dataclass
from importlib.resources import files

import av
import pybase64

from antiphon_engine.audio.files import AudioFileError, read_audio
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, to_wav
from antiphon_engine.contract.errors import BackendError

MIN_VOICE_S = 1
MAX_VOICE_S = 30
MAX_IMAGES = 2
MAX_IMAGE_CHARS = 4_000_000
MAX_IMAGE_PIXELS = 16_000_000
_IMAGE_CODECS = {b"\xff\xd8": "mjpeg", b"\x89P": "png"}


@dataclass(frozen=True, slots=True)
class ReferenceVoice:
    uri: str
    samples: int


def default_voice() -> ReferenceVoice:
    return _to_voice(files("antiphon_engine.minicpm").joinpath("reference_voice.wav").read_bytes())


def read_voice(uri: str) -> ReferenceVoice:
    """The reference voice, as upstream takes it.

    Decoded here and encoded afresh, because upstream would fetch any URL that it is given.
    """
    header, _, data = uri.partition(",")
    try:
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise AudioFileError("It must be a base64 data: URI.")
        return _to_voice(pybase64.b64decode(data))
    except (AudioFileError, ValueError) as error:
        raise BackendError("invalid_ref_audio", f"ref_audio cannot be used. {error}") from error


def _to_voice(file: bytes) -> ReferenceVoice:
    samples = read_audio(io.BytesIO(file), max_duration_s=MAX_VOICE_S)
    if len(samples) < MIN_VOICE_S * LISTEN_RATE_HZ:
        raise AudioFileError(f"The audio is shorter than {MIN_VOICE_S} s.")
    encoded = pybase64.b64encode_as_string(to_wav(samples, LISTEN_RATE_HZ))
    return ReferenceVoice(f"data:audio/wav;base64,{encoded}", len(samples))


def image_fault(images: tuple[str, ...]) -> str | None:
    """Why these cannot go with a unit. Upstream would drop the unit's audio along with them."""
    if len(images) > MAX_IMAGES:
        return f"One second of audio takes at most {MAX_IMAGES} images."
    if any(len(image) > MAX_IMAGE_CHARS for image in images):
        return f"An image is longer than {MAX_IMAGE_CHARS:,} characters of base64."
    if not all(map(_decodes, images)):
        return f"An image is not a readable JPEG or PNG of at most {MAX_IMAGE_PIXELS:,} pixels."
    return None


def _decodes(image: str) -> bool:
    try:
        data = pybase64.b64decode(image, validate=True)
        decoder = av.CodecContext.create(_IMAGE_CODECS[data[:2]], "r")
        assert isinstance(decoder, av.VideoCodecContext)
        decoder.options = {"max_pixels": str(MAX_IMAGE_PIXELS), "err_detect": "explode"}
        return bool(decoder.decode(av.Packet(data)) or decoder.decode(None))
    except (ValueError, KeyError, av.FFmpegError):
        return False
