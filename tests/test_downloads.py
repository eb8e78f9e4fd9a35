"""`reins serve OWNER/NAME` against a small hub on loopback."""

import json
import threading

import httpx
import pytest
from safetensors.torch import load_file, save_file

from tests.checkpoints import Scripted
from tests.hub import COMMITS, publishing
from tests.serving import Server, free_port, reins, wait_for


@pytest.fixture
def hub(tmp_path):
    """Its model's shards are called layers-N, beside a copy of the weights that nothing names."""
    (folder := tmp_path / "published").mkdir()
    model = Scripted(folder)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    tensors = load_file(folder / "consolidated.safetensors")
    shards = {name: f"layers-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with publishing(folder, tmp_path / "home") as hub:
        hub.model = model
        yield hub


def weights(hub):
    return {(commit, name) for commit, name in hub.fetched if name.endswith(".safetensors")}


def test_the_named_shards_of_a_revision_are_fetched_once_and_meanwhile_health_is_503(hub):
    port, answers = free_port(), []

    def check_health():
        wait_for(lambda: weights(hub))
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            answers.extend(
                [client.get("/health"), client.post("/v1/messages", content="a" * 10**6)]
            )
        hub.may_send_weights.set()

    threading.Thread(target=check_health, daemon=True).start()
    with Server("owner/model", "--revision", "v2", "--port", str(port), env=hub.env) as server:
        server.scripted = hub.model
        assert server.say("Hello.").content == "Hello."
    assert [(a.status_code, "is loading" in a.json()["error"]["message"]) for a in answers] == [
        (503, True)
    ] * 2
    assert weights(hub) == {(COMMITS["v2"], f"layers-{n}.safetensors") for n in (0, 1)}
    hub.fetched.clear()
    with Server("owner/model", "--revision", "v2", env=hub.env) as server:
        assert not hub.fetched
        assert not any(word in server.log for word in ("Fetching", "Download", "%|"))


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], "bitsandbytes"),
        ({"intermediate_size": 10**9}, [], "Not enough memory"),
        ({"intermediate_size": 10**9, "hidden_act": "gelu"}, [], "Not enough memory"),
        ({}, ["--revision", "v9"], "no revision 'v9'"),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_weights_are_fetched(
    hub, changes, flags, reason
):
    config = hub.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    result = reins("serve", "owner/model", "--port", 0, *flags, **hub.env)
    assert (result.returncode, reason in result.stderr) == (1, True), result.stderr
    assert not weights(hub)
