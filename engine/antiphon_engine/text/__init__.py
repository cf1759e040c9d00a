"""Text handling that models share: clauses, reading aloud, reasoning and chat messages."""
