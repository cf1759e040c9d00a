"""`antiphon bench`: callers who talk in real time, and what they had to wait."""
