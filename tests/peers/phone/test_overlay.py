"""compose.phone.yaml over each variant."""

import pytest

from tests.peers.deploy.docker_files import (
    PHONE,
    VARIANTS,
    compose_services,
    dockerfile_of,
    instructions,
)
from tests.peers.phone.pbx import SETTINGS


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_adds_the_clinic_and_opens_nothing_to_other_machines(tmp_path, variant):
    services = compose_services(tmp_path, (variant, PHONE), SETTINGS)
    server, pbx, diary = services["antiphon"], services["asterisk"], services["clinic"]
    mounts = {volume["target"]: volume["source"] for volume in server["volumes"]}
    assert mounts[server["environment"]["ANTIPHON_AGENTS"]] == str(tmp_path / "examples/clinic")
    [port] = [port for port in server["ports"] if port["protocol"] == "tcp"]
    assert pbx["environment"]["ANTIPHON_SERVER"] == f"{port['host_ip']}:{port['published']}"
    assert pbx["environment"]["PHONE_ADDRESS"] == "127.0.0.1" and "ports" not in diary
    for service in (pbx, diary):
        assert instructions(dockerfile_of(service), "USER") == ["10001"]
        assert service["cap_drop"] == ["ALL"] and service["read_only"]
