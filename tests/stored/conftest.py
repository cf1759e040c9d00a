from tests.support.command import antiphon, sim_url

__all__ = ["antiphon", "sim_url"]
