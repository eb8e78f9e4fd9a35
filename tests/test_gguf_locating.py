"""Which GGUF file a name stands for, on disk and on a small hub on loopback."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGUFWriter

from server.download import locate
from server.errors import StartError
from server.variants import choose_variant
from tests.hub import COMMITS, publishing

FILES = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "config.json",
    "imatrix-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.f16.gguf",
    "mmproj-F32.gguf",
    "mtp-m-Q5_0.gguf",
]
# The hub's client reads its address on import, so it needs a process of its own.
CLIENT = """
import json, sys
from server.download import locate
from server.errors import StartError

def attempt(model):
    try:
        checkpoint = locate(model)
    except StartError as error:
        return str(error)
    files = list(checkpoint.gguf.files) if checkpoint.gguf else []
    if sys.argv[1] == "fetch":
        checkpoint.fetch(files)
    return {
        "names": checkpoint.names,
        "files": {name: (checkpoint.folder / name).is_file() for name in files},
        "imports_gguf": "gguf" in sys.modules,
    }

print(json.dumps([attempt(model) for model in sys.argv[2:]]))
"""


def write(file, parts=1):
    file.parent.mkdir(parents=True, exist_ok=True)
    writer = GGUFWriter(file, "llama", split_max_tensors=1 if parts > 1 else 0)
    writer.add_token_list(["a", "b"])
    for part in range(parts):
        writer.add_tensor(f"tensor{part}", np.ones(64, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "published"
    write(folder / "BF16/m-BF16.gguf", parts=2)
    for name in FILES[3:]:
        write(folder / name)
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def hub(folder, tmp_path):
    with publishing(folder, tmp_path / "home") as hub:
        yield hub


def client(hub, action, *models, **environment):
    command = [sys.executable, "-c", CLIENT, action, *models]
    environment = os.environ | hub.env | environment
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        (FILES, "q8_0", "m-Q8_0.gguf"),
        (FILES, "F16", "m.f16.gguf"),
        (FILES, "bf16", FILES[0]),
        (FILES, "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (FILES, "UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (FILES, None, "m-Q4_K_M.gguf"),
        (["m-Q2_K.gguf", "m-Q8_0.gguf"], None, "m-Q8_0.gguf"),
        (["mmproj-Q8_0.gguf", "z-MXFP4.gguf"], None, "z-MXFP4.gguf"),
        (["m-MTP-Q6_K.gguf"], "Q6_K", "m-MTP-Q6_K.gguf"),
    ],
)
def test_a_tag_takes_its_own_variant(files, tag, chosen):
    assert choose_variant(files, tag, "owner/model") == chosen


@pytest.mark.parametrize("tag", ["Q4_K", "K_M", "F32", "Q5_0", "Q.*"])
def test_an_unknown_tag_lists_those_of_the_models(tag):
    with pytest.raises(StartError, match=r"one of BF16, Q4_K_M, Q8_0, UD-Q4_K_XL, f16\.$"):
        choose_variant(FILES, tag, "owner/model")


def test_files_and_folders_on_disk(folder):
    def found(model):
        checkpoint = locate(str(model))
        files = [str((checkpoint.folder / n).relative_to(folder)) for n in checkpoint.gguf.files]
        return checkpoint.names, files

    assert found(folder) == (("m-Q4_K_M",), ["m-Q4_K_M.gguf"])
    assert found(f"{folder}:bf16") == found(folder / FILES[1]) == (("m-BF16",), FILES[:2])
    checkpoint = locate(str(folder))
    assert checkpoint.metadata["tokenizer.ggml.tokens"] == ["a", "b"]
    assert "tokenizer.ggml.tokens" not in checkpoint.gguf.metadata
    (folder / "model.safetensors").touch()
    assert locate(str(folder)).gguf is None
    (folder / FILES[0]).unlink()
    for model, reason in [
        (folder / FILES[1], "00001-of-00002.gguf' is missing"),
        (folder / "absent.gguf", "is not a folder or a GGUF file"),
        (folder / "config.json", "is not a folder"),
    ]:
        with pytest.raises(StartError, match=reason):
            locate(str(model))


def test_a_name_on_the_hub_is_located_without_downloading_a_file(hub):
    *found, no_tag, no_file = client(
        hub,
        "locate",
        "owner/model",
        "hf.co/owner/model:q8_0",
        "owner/model/m.f16.gguf",
        "https://huggingface.co/owner/model/resolve/v2/m-Q8_0.gguf?download=true",
        "owner/model:Q3_K_S",
        "owner/model/absent.gguf",
    )
    assert [(each["names"], each["files"]) for each in found] == [
        (["model", "owner/model"], {"m-Q4_K_M.gguf": False}),
        (["model:q8_0", "owner/model:q8_0"], {"m-Q8_0.gguf": False}),
        (["m.f16", "owner/model/m.f16.gguf"], {"m.f16.gguf": False}),
        (["m-Q8_0", "owner/model/m-Q8_0.gguf"], {"m-Q8_0.gguf": False}),
    ]
    assert "Choose one of BF16, " in no_tag
    assert "has no file absent.gguf" in no_file
    assert not hub.fetched


def test_only_the_variant_is_fetched_and_then_it_needs_no_hub(hub):
    (online,) = client(hub, "fetch", "owner/model:BF16")
    assert list(online["files"].values()) == [True, True]
    assert sorted(hub.fetched) == [(COMMITS["main"], name) for name in FILES[:2]]
    hub.shutdown()
    hub.server_close()
    for environment in ({}, {"HF_HUB_OFFLINE": "1"}):
        cached, other = client(hub, "fetch", "owner/model:BF16", "owner/model:Q8_0", **environment)
        assert cached == online
        assert "hub cannot be reached" in other


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_damaged_file_is_refused_while_it_is_on_the_hub(hub, takes_ranges):
    hub.takes_ranges = takes_ranges
    file = hub.folder / "m-Q8_0.gguf"
    file.write_bytes(file.read_bytes()[:-1])
    (hub.folder / FILES[1]).unlink()
    truncated, partial = client(hub, "fetch", "owner/model:Q8_0", "owner/model:BF16")
    assert "'m-Q8_0.gguf' is truncated" in truncated
    assert "00002-of-00002.gguf' is missing" in partial


def test_a_repository_with_safetensors_too_serves_those_unless_it_has_a_tag(hub):
    (hub.folder / "model.safetensors").touch()
    plain, tagged = client(hub, "locate", "owner/model", "owner/model:Q8_0")
    assert (plain["files"], plain["imports_gguf"]) == ({}, False)
    assert list(tagged["files"]) == ["m-Q8_0.gguf"]
    assert hub.fetched == [(COMMITS["main"], "config.json")]
    assert client(hub, "locate", "owner/model", HF_HUB_OFFLINE="1") == [plain]
