"""A recogniser, a language model and a voice, composed into one engine."""

from antiphon_engine.cascade.engine import Cascade
from antiphon_engine.cascade.faults import Deadlines
from antiphon_engine.text.reading.reader import Reader

__all__ = ["Cascade", "Deadlines", "Reader"]
