"""whisper_reference.py MODEL IN.npz OUT.npz: features and logits by `transformers`, in float32."""

import sys

import numpy as np
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

name, given, output = sys.argv[1], np.load(sys.argv[2]), sys.argv[3]
extractor = WhisperFeatureExtractor()
features = extractor(given["wave"], sampling_rate=16_000, return_tensors="pt").input_features
model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()
with torch.no_grad():
    logits = model(features, decoder_input_ids=torch.from_numpy(given["ids"])[None]).logits
np.savez(output, features=features[0].numpy(), logits=logits[0].numpy())
