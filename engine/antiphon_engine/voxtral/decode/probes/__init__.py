"""Small experiments on vLLM's real classes, for `antiphon_engine.voxtral.check`."""


class Misbehaved(Exception):
    """Says what vLLM did."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Misbehaved(otherwise)
