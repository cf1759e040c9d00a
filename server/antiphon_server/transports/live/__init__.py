"""OpenAI's Live protocol: audio both ways without a break, and the server plays the replies."""
