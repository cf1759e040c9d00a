"""The judges of `session/judges.py`: has the turn ended, and does this speech interrupt."""
