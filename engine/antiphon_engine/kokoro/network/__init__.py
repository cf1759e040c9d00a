"""Kokoro's network in torch, for one clause at a time, with the weights of its ONNX file.

Activations are (time, channels). Time is padded to a few fixed lengths, and the true length stays
on the device, so a CUDA graph fits every clause up to its length. Nothing in a forward pass may
read a tensor's value on the host or copy one from it.
"""
