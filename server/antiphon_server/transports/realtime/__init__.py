"""Events at the socket: OpenAI Realtime GA, and thin translations for other dialects."""
