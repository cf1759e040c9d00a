"""SmolLM2 and other small Llama models on onnxruntime: the language model for any CPU."""
