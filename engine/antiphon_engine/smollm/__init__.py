"""SmolLM2 and other small Llama models on CTranslate2: the language model for any CPU."""
