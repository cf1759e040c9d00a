import pytest

from antiphon_engine.host import supervisor
from tests.support.voxtral_peer import CPU_ENV, python


@pytest.fixture(scope="module", autouse=True)
def model_processes_run_in_vllms_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervisor, "INTERPRETER", python())
        for name, value in CPU_ENV.items():
            patch.setenv(name, value)
        yield
