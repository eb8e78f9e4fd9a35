"""`reins serve` on a GGUF of the scripted model, from a small hub on loopback."""

import pytest
from gguf import MODEL_ARCH, GGUFValueType, GGUFWriter, get_tensor_name_map
from safetensors.numpy import load_file
from transformers import AutoConfig

from tests.checkpoints import TEMPLATE
from tests.gguf_metadata import converted
from tests.hub import publishing
from tests.serving import HERMES_CALL, OSLO, TOOLS, Server, reins, user


def write(model, file, pre):
    config = AutoConfig.from_pretrained(model.folder)
    writer = GGUFWriter(file, "llama", split_max_tensors=10)
    writer.add_block_count(1)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(1)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_chat_template(TEMPLATE)
    writer.add_sampling_temp(0.0)
    writer.add_token_merges(["<|im_end |>"])  # A file needs one, and this one must not be used.
    for key, value in converted(model.tokenizer, pre).items():
        if key.startswith("tokenizer.") and value:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, 1)
    for name, tensor in load_file(model.folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # A GGUF interleaves the halves of Llama's heads.
            tensor = tensor.reshape(2, len(tensor) // 2, -1).swapaxes(0, 1).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def hub(hermes_model, tmp_path):
    (folder := tmp_path / "published/F32").mkdir(parents=True)
    write(hermes_model, folder / "scripted-F32.gguf", "gpt-2")
    write(hermes_model, folder.with_name("scripted-ODD.gguf"), "odd")
    with publishing(folder.parent, tmp_path / "home") as hub:
        yield hub


def test_a_split_variant_is_fetched_and_makes_calls(hub, hermes_model):
    with Server("owner/model:f32", "--format", "hermes", env=hub.env) as server:
        server.scripted = hermes_model
        said = server.say(f"<think>Hm.</think>{HERMES_CALL}", tools=TOOLS)
        assert (said.reasoning, said.calls, said.reply["model"]) == ("Hm.", [OSLO], "model:f32")
        tokens = server.ok("/tokenize", messages=[user("a<|im_end|>")])["tokens"]
        assert tokens.count(hermes_model.token("<|im_end|>")) == 1
    assert sorted(name for _, name in hub.fetched) == [
        f"F32/scripted-F32-0000{part}-of-00002.gguf" for part in (1, 2)
    ]


def test_an_unknown_tokenizer_is_refused_before_the_weights_are_fetched(hub):
    result = reins("serve", "owner/model:ODD", "--port", 0, **hub.env)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "pre-tokenizer, 'odd'" in line) == (1, True), line
    assert not hub.fetched
