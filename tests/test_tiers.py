"""Host memory and the disk below the real engine, on random checkpoints."""

import os
import resource
import sqlite3
import stat
from contextlib import closing

import numpy as np
import pytest

from runtime.errors import LoadError
from scheduler.messages import TierOptions
from scheduler.tiers.disk import DiskStore
from scheduler.tiers.opening import open_disk, resolve
from tests import families
from tests.serving import wait_for
from tests.test_engine import (
    assert_matches,
    assert_sessions_come_back_from_host_memory,
    engine_with,
    request,
    run,
)

PROMPT = families.random_tokens(400, 0)
KINDS = ["llama", "gemma4_text", "gpt_oss", "deepseek_v3", "qwen3_5_text", "lfm2", "gemma2"]


@pytest.fixture
def llama(tmp_path):
    families.save_random(families.make_config("llama"), tmp_path / "model")
    return families.load(tmp_path / "model")


def one_life(model, folder, prompt=PROMPT, size=1 << 30, **fields):
    """Starts with nothing on the device, serves one request, and stops."""
    with closing(engine_with(model, DiskStore(folder, size))) as engine:
        return run(engine, request(0, prompt, 8, history_length=len(prompt) - 3, **fields))[0]


def entries(folder):
    return sorted(folder.glob("reins-cache/[0-9a-f]*"))


def name(number):
    return f"{number:040x}"


@pytest.mark.parametrize("family", KINDS)
def test_a_prompt_comes_back_from_disk_and_gives_the_same_logits(family, tmp_path):
    reference = families.save_random(families.make_config(family), tmp_path / "model")
    cold = one_life(families.load(tmp_path / "model"), tmp_path)
    model = families.load(tmp_path / "model")
    warm = one_life(model, tmp_path)
    assert (cold.end.cached_tokens, warm.end.cached_tokens) == (0, 384)
    assert warm.tokens == cold.tokens
    # Only the tuned path gives the same bits however its work is cut.
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=0 if model.path == "tuned" else 1e-4)
    longer = PROMPT + families.random_tokens(100, 1)
    for cached in (384, 480):
        result = one_life(model, tmp_path, longer)
        assert result.end.cached_tokens == cached
        assert_matches(reference, longer, result)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "nemotron_h"])
def test_sessions_that_evict_each_other_come_back_from_host_memory(family, tmp_path):
    reference = families.save_random(families.make_config(family), tmp_path)
    assert_sessions_come_back_from_host_memory(reference, families.load(tmp_path))


def test_other_tenants_precisions_and_weights_miss(llama, tmp_path):
    one_life(llama, tmp_path, tenant="key:salt")
    folder = tmp_path / "model"

    def cached(model, tenant="key:salt"):
        return one_life(model, tmp_path, tenant=tenant).end.cached_tokens

    assert cached(families.load(folder, max_model_len=500, threads=1)) == 384
    assert cached(llama, "key:pepper") == cached(llama, "key:\ud800") == 0
    assert cached(families.load(folder, quantize="int8")) == 0
    # The file keeps its size and its modification time, as after `cp -p`.
    weights = folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached(families.load(folder)) == 0


def test_a_damaged_entry_is_a_miss_and_is_written_again(llama, tmp_path):
    cold = one_life(llama, tmp_path)
    fifth = sorted(entries(tmp_path), key=lambda file: ranks(tmp_path)[file.name])[-5]
    data = bytearray(fifth.read_bytes())
    data[1000] ^= 1
    fifth.write_bytes(data)
    for cached in (4 * 32, 384):
        result = one_life(llama, tmp_path)
        assert (result.end.cached_tokens, result.logprobs) == (cached, cold.logprobs)


def ranks(folder):
    with closing(sqlite3.connect(*folder.glob("*/*.sqlite"))) as database:
        return dict(database.execute("SELECT name, rank FROM entries"))


def test_a_disk_that_hangs_delays_only_the_request_that_reads_it(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("scheduler.tiers.loading.GRACE_SECONDS", 0.5)
    cold = one_life(llama, tmp_path)
    first = max(entries(tmp_path), key=lambda file: ranks(tmp_path)[file.name])
    first.unlink()
    os.mkfifo(first)  # Opening it blocks until there is a writer.
    with closing(engine_with(llama, DiskStore(tmp_path, 1 << 30))) as engine:
        engine.add(request(1, PROMPT, 8))
        engine.add(request(2, [5, 6], 3))
        for _ in range(3):
            list(engine.step())
        assert list(engine.jobs) == [1]
        engine.abort(1)
        (result,) = run(engine, request(3, PROMPT, 8))
    os.close(os.open(first, os.O_WRONLY))
    assert (result.end.cached_tokens, result.logprobs) == (0, cold.logprobs)


def test_a_slow_disk_is_not_read_where_computing_is_faster(llama, tmp_path, monkeypatch):
    one_life(llama, tmp_path)
    monkeypatch.setattr(DiskStore, "seconds_per_byte", 1e-3)
    assert one_life(llama, tmp_path).end.cached_tokens == 0


def test_a_small_folder_keeps_the_start_of_the_newest_prompt(llama, tmp_path):
    one_life(llama, tmp_path, PROMPT[::-1])
    size = 5 * entries(tmp_path)[0].stat().st_size
    one_life(llama, tmp_path, size=size)
    assert sum(file.stat().st_size for file in entries(tmp_path)) == size
    assert one_life(llama, tmp_path, size=size).end.cached_tokens == 5 * 32


@pytest.mark.parametrize("damage", [b"", b"not a database" * 100, None])
def test_a_lost_index_is_made_again_from_the_files(damage, llama, tmp_path):
    one_life(llama, tmp_path)
    (index,) = tmp_path.glob("*/*.sqlite")
    index.write_bytes(index.read_bytes()[:5000] if damage is None else damage)
    assert one_life(llama, tmp_path).end.cached_tokens == 384


def test_writes_that_fail_leave_no_file_and_are_made_later(tmp_path, caplog):
    store, data = DiskStore(tmp_path, 1 << 30), np.zeros(2 << 20, np.uint8)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        store.put(name(1), data, 1.0)
        wait_for(lambda: name(1) not in store)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not entries(tmp_path)
    assert "Only speed is lost" in caplog.text
    store.put(name(1), data, 1.0)
    store.close()
    assert [file.name for file in entries(tmp_path)] == [name(1)]


def test_two_stores_share_one_folder_and_its_size(tmp_path):
    stores = [DiskStore(tmp_path, 50 * 1016) for _ in range(2)]
    for number in range(200):
        stores[number % 2].put(name(number), np.full(1000, number, np.uint8), number)
    wait_for(lambda: all(name(n) in store for store in stores for n in range(150, 200)))
    for store in stores:
        assert all((store.get(name(n), 1000) == n).all() for n in range(150, 200))
        store.close()
    assert [file.name for file in entries(tmp_path)] == list(map(name, range(150, 200)))


def test_only_its_own_files_are_private_or_deleted(llama, tmp_path):
    own = tmp_path / "reins-cache"
    own.mkdir(0o777)
    others = [tmp_path / name(1), own / "notes.txt"]
    for file in others:
        file.write_text("mine")
    tmp_path.chmod(0o755)
    one_life(llama, tmp_path)
    modes = {stat.S_IMODE(file.stat().st_mode) for file in own.iterdir() if file not in others}
    assert (stat.S_IMODE(own.stat().st_mode), modes) == (0o700, {0o600})
    DiskStore(tmp_path, 1).close()
    assert sorted(file.name for file in own.iterdir()) == ["index-1.sqlite", "notes.txt"]
    assert (others[0].read_text(), stat.S_IMODE(tmp_path.stat().st_mode)) == ("mine", 0o755)


def test_folders_and_models_that_cannot_be_used_are_refused(tmp_path):
    (tmp_path / "reins-cache").symlink_to(tmp_path)
    with pytest.raises(LoadError, match="is a link"):
        open_disk(TierOptions(folder=tmp_path))
    families.save_random(families.make_config("lfm2_moe"), tmp_path / "model")
    with pytest.raises(LoadError, match="Leave out --cache-dir"):
        resolve(TierOptions(folder=tmp_path), families.load(tmp_path / "model"))


def test_on_a_nearly_full_disk_new_entries_replace_old_ones(tmp_path, monkeypatch, caplog):
    for number in range(4):
        if number == 3:
            monkeypatch.setattr("shutil.disk_usage", lambda _: (500 << 30, 0, 800 << 20))
        with closing(DiskStore(tmp_path, 1 << 30)) as store:
            store.put(name(number), np.zeros(1000, np.uint8), number)
    assert [file.name for file in entries(tmp_path)] == [name(1), name(2), name(3)]
    assert "nearly full" in caplog.text
