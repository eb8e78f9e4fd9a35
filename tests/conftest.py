import os

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["NO_PROXY"] = "127.0.0.1,localhost"
for name in [name for name in os.environ if name.startswith("REINS_")]:
    del os.environ[name]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def hermes_model(tmp_path_factory):
    from tests.checkpoints import Scripted

    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    return Scripted(tmp_path_factory.mktemp("scripted"), markers)


@pytest.fixture(scope="session")
def server(hermes_model):
    """A scripted model that writes hermes calls, and thinks."""
    from tests.serving import Server

    with Server(hermes_model, "--format", "hermes", "--kv-cache-memory", "200M") as running:
        yield running
