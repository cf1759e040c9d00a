import io
import wave

from antiphon_engine.audio.pcm import Encoding, decode


def to_wav(audio: bytes, encoding: Encoding, rate_hz: int) -> bytes:
    """Audio as it crosses the socket, as a 16-bit WAV file."""
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, rate_hz, 0, "NONE", ""))
        wav.writeframes(decode(audio, encoding).tobytes())
    return file.getvalue()
