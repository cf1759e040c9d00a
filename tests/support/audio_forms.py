"""The forms in which people's audio arrives. Each turns 16 kHz mono samples into a file's bytes."""

import io
import struct

import av
import numpy as np
import soundfile
import soxr


def with_soundfile(container, subtype, rate_hz=16000, gains=(1,), endian=None):
    def write(samples):
        wave = soxr.resample(samples / 32768, 16000, rate_hz).clip(-1, 1)[:, None] * np.array(gains)
        file = io.BytesIO()
        soundfile.write(file, wave, rate_hz, subtype, endian, container)
        return file.getvalue()

    return write


def with_ffmpeg(container, codec, rate_hz, layout="mono", **options):
    def write(samples):
        file = io.BytesIO()
        with av.open(file, "w", container, container_options=options) as output:
            stream = output.add_stream(codec, rate=rate_hz, layout=layout)
            frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            output.mux(stream.encode(frame))
            output.mux(stream.encode(None))
        return file.getvalue()

    return write


def video(container, clips, origin_s=0):
    """A blank picture from time 0, with sound only where `clips` ({start_s: samples}) has some."""
    file, size = io.BytesIO(), 1152
    with av.open(file, "w", container) as output:
        picture = output.add_stream("mpeg2video", rate=25, width=32, height=32)
        sound = output.add_stream("mp2", rate=16000, layout="mono")
        packets = []
        for index in range(round(25 * max(s + len(clip) / 16000 for s, clip in clips.items()))):
            frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            frame.pts = 25 * origin_s + index
            packets += picture.encode(frame)
        for start_s, clip in clips.items():
            # An encoder would close the holes, so each clip's packets are moved after it.
            encoder = av.CodecContext.create("mp2", "w")
            encoder.sample_rate, encoder.layout, encoder.format = 16000, "mono", "s16"
            frame = av.AudioFrame.from_ndarray(clip[None], "s16", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            for index, packet in enumerate(encoder.encode(frame) + encoder.encode(None)):
                packet.pts = packet.dts = round((origin_s + start_s) * 16000) + index * size
                packet.stream = sound
                packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def streamed_wav(length_field):
    def write(samples):
        data = bytearray(with_soundfile("WAV", "PCM_16")(samples))
        for offset in (4, 40):
            struct.pack_into("<I", data, offset, length_field)
        return bytes(data)

    return write


FORMS = {
    "wav_8_bit": with_soundfile("WAV", "PCM_U8", 22050),
    "wav_24_bit_stereo": with_soundfile("WAV", "PCM_24", 44100, (1, 1)),
    "wav_right_channel_only": with_soundfile("WAV", "PCM_16", 48000, (0, 1)),
    "wav_opposed_channels": with_soundfile("WAV", "PCM_16", 16000, (1, -1)),
    "wav_float_six_channels": with_soundfile("WAVEX", "FLOAT", 96000, (1,) * 6),
    "wav_big_endian": with_soundfile("WAV", "PCM_24", endian="BIG"),
    "wav_mu_law": with_soundfile("WAV", "ULAW", 8000),
    "wav_a_law": with_soundfile("WAV", "ALAW", 8000),
    "wav_adpcm": with_soundfile("WAV", "IMA_ADPCM"),
    "wav_rf64": with_soundfile("RF64", "PCM_16"),
    "wav_streamed_length_0": streamed_wav(0),
    "wav_streamed_length_max": streamed_wav(0xFFFFFFFF),
    "wav_streamed_by_sox": streamed_wav(0x7FFFF000),
    "aiff": with_soundfile("AIFF", "PCM_16", 44100),
    "flac": with_soundfile("FLAC", "PCM_16"),
    "ogg_vorbis": with_soundfile("OGG", "VORBIS", 44100),
    "ogg_opus": with_ffmpeg("ogg", "libopus", 48000),
    "mp3": with_ffmpeg("mp3", "libmp3lame", 44100, "stereo"),
    "m4a": with_ffmpeg("ipod", "aac", 44100),
    "mp4_from_safari": with_ffmpeg("mp4", "aac", 48000, movflags="frag_keyframe+empty_moov"),
    "webm": with_ffmpeg("webm", "libopus", 48000, live="1"),
}
