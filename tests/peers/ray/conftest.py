import pytest

from tests.peers.ray.calls import AGENT, SETUP, Calls
from tests.peers.ray.cluster import ray_cluster
from tests.support.keys import SALES, SUPPORT, toml


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as cluster:
        (cluster.folder / "keys.toml").write_text(toml(support=(SUPPORT, 1), sales=(SALES, None)))
        (cluster.folder / "agents").mkdir()
        (cluster.folder / "agents/clinic.yaml").write_text(AGENT)
        yield cluster


@pytest.fixture
def replicas(cluster):
    cluster.run(**SETUP, autoscaling={"min_replicas": 2, "max_replicas": 2})
    return cluster.replicas(2)


@pytest.fixture
async def calls(cluster, replicas):
    calls = Calls(cluster.url)
    yield calls
    await calls.hang_up()
