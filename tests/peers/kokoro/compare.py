"""compare.py FOLDER PHRASES: how closely the torch network follows onnxruntime, as JSON.

It runs where torch is, on a GPU if there is one. PHRASES is JSON: ids and a speed for each voice.

The stages are compared one by one, since whole waves cannot be equal. The vocoder is given the
phases of a buzz, and in the bands that the buzz leaves empty those are the phases of rounding
errors, which differ between any two programs.
"""

import json
import sys

import numpy as np
import onnxruntime
import torch

from antiphon_engine.kokoro.files import Files
from antiphon_engine.kokoro.network import layers
from antiphon_engine.kokoro.network.runner import (
    FRAME_LENGTHS,
    ID_LENGTHS,
    TorchRunner,
    padded,
    upload,
)
from antiphon_engine.kokoro.network.vocoder import FRAME_SAMPLES
from antiphon_engine.kokoro.onnx_runner import inputs_of
from antiphon_engine.kokoro.phrase import STYLE_SIZE, Phrase

STAGES = (
    "/decoder/decoder/decode.3/Div_4_output_0",
    "/decoder/decoder/Unsqueeze_output_0",
    "/decoder/decoder/generator/Concat_3_output_0",
)
GRAPH_OF_MODEL, OUTPUT_OF_GRAPH, NAME_OF_OUTPUT = 7, 12, 1


def field(number, payload):
    assert len(payload) < 128
    return bytes([number << 3 | 2, len(payload)]) + payload


def reference_session(network):
    """Protobuf merges a message that comes twice, so more outputs can be put after the file."""
    outputs = b"".join(
        field(GRAPH_OF_MODEL, field(OUTPUT_OF_GRAPH, field(NAME_OF_OUTPUT, name.encode())))
        for name in STAGES
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(network.read_bytes() + outputs, options)


def agreement_db(expected, found):
    """The signal against the difference. Rows past the expected ones are padding."""
    expected, found = expected.cpu().double(), found[: len(expected)].cpu().double()
    error = (expected - found).square().sum().clamp(min=1e-30)
    return round(10 * (expected.square().sum() / error).log10().item(), 1)


def spectrogram(wave):
    return torch.stft(wave, 1024, 256, window=torch.hann_window(1024), return_complex=True).abs()


def points(source):
    """Magnitudes and phases as points in a plane, where the phase of nothing counts for nothing."""
    return torch.view_as_real(torch.polar(*source.chunk(2, 1)))


def lengthened(x, rows):
    return torch.nn.functional.pad(x, (0, 0, 0, rows - len(x)))


def stages(runner, phrase, reference, is_padded):
    """Each stage is given the reference's input, so that errors do not add up."""
    request = upload(phrase, runner.device)
    wave, features, pitch_hz, source = (tensor.to(request.device) for tensor in reference)
    id_rows = padded(len(phrase.ids) + 1, ID_LENGTHS) if is_padded else len(phrase.ids)
    phonemes, ends = runner.lanes[0].read(id_rows, request)
    frames = len(wave) // FRAME_SAMPLES
    rows = padded(frames + 1, FRAME_LENGTHS) if is_padded else frames
    figures = {"extra_frames": int(ends[-1]) - frames}
    style = request[:STYLE_SIZE]
    if not figures["extra_frames"]:
        own_features, own_pitch_hz, _ = runner.sound.decode(phonemes, ends, style, rows)
        figures["features_db"] = agreement_db(features, own_features)
        figures["pitch_db"] = agreement_db(pitch_hz, own_pitch_hz)
    halves = layers.Span(2 * rows, ends.new_tensor(2 * frames).int())
    vocoder = runner.sound.vocoder
    own_source = vocoder.source(lengthened(pitch_hz, halves.rows), halves)
    figures["source_db"] = agreement_db(points(source), points(own_source))
    features = lengthened(features, halves.rows).to(phonemes.dtype)
    own_wave = vocoder(features, lengthened(source, len(own_source)), style.chunk(2)[0], halves)
    return figures | {"vocoder_db": agreement_db(wave, own_wave)}


@torch.no_grad()
def compare(runner, session, phrase):
    wave, features, pitch_hz, source = map(torch.from_numpy, session.run(None, inputs_of(phrase)))
    reference = wave[0], features[0].T, pitch_hz[0].T, source[0].T
    runner.lanes[0].start(phrase)
    while (whole := runner.lanes[0].wave()) is None:
        pass
    said = torch.from_numpy(np.array(whole))
    whole = {"extra_samples": len(said) - len(wave[0])}
    if not whole["extra_samples"]:
        whole["spectrogram_db"] = agreement_db(spectrogram(wave[0]), spectrogram(said))
    return {
        "unpadded": stages(runner, phrase, reference, is_padded=False),
        "padded": stages(runner, phrase, reference, is_padded=True),
        "whole": whole,
    }


if __name__ == "__main__":
    files = Files.fetch(sys.argv[1])
    runner, session = TorchRunner.for_this_machine(files.network), reference_session(files.network)
    figures = {
        voice: compare(runner, session, Phrase.of(ids, files.styles[voice], speed))
        for voice, (ids, speed) in json.loads(sys.argv[2]).items()
    }
    print(json.dumps(figures))
