"""The Free Spoken Digit Dataset, from the joined copy beside the checkout."""

import csv
import functools

import soundfile

from tests.support.paths import shared
from tests.support.spoken_digits import TEST_TAKES


def lay_out_as_published(folder, takes=TEST_TAKES):
    joined = shared("digits")
    read = functools.cache(lambda name: soundfile.read(joined / name, dtype="int16"))
    with (joined / "manifest.tsv").open() as manifest:
        for row in csv.DictReader(manifest, delimiter="\t"):
            if int(row["take"]) in takes:
                samples, rate_hz = read(row["file"])
                speaker = row["file"].removesuffix(".flac").partition("-")[2]
                path = folder / f"{row['digit']}_{speaker}_{row['take']}.wav"
                soundfile.write(path, samples[int(row["start"]) : int(row["end"])], rate_hz)
    return folder
