from tests.support.command import antiphon

__all__ = ["antiphon"]
