"""GGUF headers: those that the `gguf` package writes, and damaged ones."""

import struct
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType, GGUFWriter
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.errors import LoadError
from runtime.weights.gguf.cursor import Stream
from runtime.weights.gguf.header import read_header

ESCAPE = "\x1b[2J\n"
PACKED = f"packed{ESCAPE}"


def write(file, alignment=None, **options):
    writer = GGUFWriter(file, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind in set(GGUFValueType) - {GGUFValueType.STRING, GGUFValueType.ARRAY}:
        value = -3 if kind.name.startswith(("INT", "FLOAT")) else 1
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value, 0], GGUFValueType.ARRAY, kind)
    writer.add_token_list(["a", "", "漢字", "b c"])
    writer.add_eos_token_id(2)
    writer.add_tensor("norm", np.arange(5, dtype=np.float32))
    writer.add_tensor("experts", np.ones((2, 3, 4), np.float16))
    writer.add_tensor(PACKED, np.ones((16, 34), np.uint8), raw_dtype=GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "model.gguf").read_bytes()


def read(data, chunk=1 << 20):
    chunks = (data[at : at + chunk] for at in range(0, len(data), chunk))
    return read_header(Path("model.gguf"), lambda _: nullcontext(Stream(len(data), chunks)))


def refusal(action, *arguments):
    with pytest.raises(LoadError) as caught:
        action(*arguments)
    assert str(caught.value).isprintable()
    return str(caught.value)


def patched(data, after, skip, code, value):
    at = data.index(after.encode()) + len(after) + skip
    return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]


@pytest.mark.parametrize("alignment", [None, 256])
def test_a_header_is_what_the_gguf_package_reads(tmp_path, alignment):
    file = write(tmp_path / "model.gguf", alignment)
    header, oracle = read_header(file), GGUFReader(file)
    fields = {k: f.contents() for k, f in oracle.fields.items() if not k.startswith("GGUF.")}
    assert header.metadata == fields
    assert {name: (*info, info.nbytes) for name, info in header.tensors.items()} == {
        t.name: (file.name, t.tensor_type, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in oracle.tensors
    }
    assert fields.keys() - header.without_vocabulary().metadata.keys() == {"tokenizer.ggml.tokens"}


@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_the_size_of_the_chunks_does_not_matter(sound, chunk):
    assert read(sound, chunk) == read(sound)


def test_any_part_names_a_split_file_and_a_missing_one_is_named(tmp_path):
    write(tmp_path / "model.gguf", split_max_tensors=1)
    parts = sorted(tmp_path.iterdir())
    header = read_header(parts[1])
    assert header.files == tuple(f"model-0000{n}-of-00003.gguf" for n in (1, 2, 3))
    assert tuple(info.file for info in header.tensors.values()) == header.files
    assert header.metadata["general.architecture"] == "llama"
    parts[2].write_bytes(parts[1].read_bytes())
    assert "do not belong together" in refusal(read_header, parts[0])
    parts[2].unlink()
    assert "00003-of-00003.gguf' is missing" in refusal(read_header, parts[0])
    assert "one of 3 parts" in refusal(read_header, parts[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (ESCAPE.encode(), "not a GGUF file"),
    ],
)
def test_another_kind_of_file_is_named(data, cause):
    assert cause in refusal(read, data)


def test_a_big_endian_file_is_named(tmp_path):
    file = write(tmp_path / "model.gguf", endianess=GGUFEndian.BIG)
    assert "big-endian" in refusal(read_header, file)


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "cause"),
    [
        ("GGUF", 0, "<I", 1, "version 1"),
        ("GGUF", 4, "<Q", 2**60, "tensors"),
        ("GGUF", 12, "<Q", 2**60, "metadata keys"),
        ("general.architecture", 0, "<I", 77, "unknown type 77"),
        ("general.architecture", 4, "<Q", 2**40, "more than 128 MiB"),
        ("many.UINT8", 8, "<Q", 10**8, "100,000,000 items"),
        ("tokenizer.ggml.tokens", 8, "<Q", 2**63, "items"),
        (PACKED, 0, "<I", 2**31, "dimensions"),
        (PACKED, 4, "<Q", 33, "not whole blocks"),
        (PACKED, 12, "<Q", 2**62, "its tensors need"),
        (PACKED, 20, "<I", 99, "unknown tensor type 99"),
        (PACKED, 24, "<Q", 0, "overlaps"),
    ],
)
def test_a_damaged_field_is_named_in_little_memory(sound, after, skip, code, value, cause):
    tracemalloc.start()
    try:
        assert cause in refusal(read, patched(sound, after, skip, code, value))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_ends_anywhere_early_is_truncated(sound):
    for size in range(4, len(sound)):
        assert "truncated" in refusal(read, sound[:size])


@settings(max_examples=1000)
@given(st.data())
def test_any_damage_is_refused_in_one_line_or_leaves_the_tensors_within_the_file(sound, data):
    at = data.draw(st.integers(0, read(sound).tensors["norm"].offset))
    noise = data.draw(st.binary(min_size=1, max_size=8))
    try:
        header = read(sound[:at] + noise + sound[at + len(noise) :])
    except LoadError as error:
        assert str(error).isprintable() and len(str(error)) < 300
    else:
        assert all(info.offset + info.nbytes <= len(sound) for info in header.tensors.values())
