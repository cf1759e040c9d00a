"""What an engine and its parts are, and what each can do."""
