"""Finds card numbers in a call, and says which text and audio must be hidden."""
