"""`--cache-dir`, through servers that stop, are killed, and run side by side."""

import hashlib

from tests.serving import Server, reins, user, wait_for

STORY = "".join(f"Line {number} of a long story. " for number in range(60))


def ask(server, key, text=STORY, **fields):
    body = {"messages": [user(text)], "max_tokens": 8, "temperature": 0, "logprobs": True}
    response = server.http.post(
        "/v1/chat/completions", json=body | fields, headers={"Authorization": f"Bearer {key}"}
    )
    reply = response.raise_for_status().json()
    usage = reply["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"], reply[
        "choices"
    ]


def test_prompts_outlive_their_server_and_stay_with_their_key(hermes_model, tmp_path):
    flags = "--cache-dir", str(tmp_path), "--kv-cache-memory", "100M", "--api-key"
    with Server(hermes_model, *flags, "alpha-secret,beta-secret") as first:
        assert f"up to 32.0 GiB in {tmp_path}" in first.log
        share, cold = ask(first, "alpha-secret")
        assert share == 0
        wait_for(lambda: len(list(tmp_path.glob("*/*"))) > len(STORY) // 32)
        with Server(hermes_model, *flags, "beta-secret,alpha-secret", key="beta-secret") as second:
            ask(first, "beta-secret", STORY[::-1])
            first.engine.kill()
            share, warm = ask(second, "alpha-secret")
            assert (share > 0.97, warm) == (True, cold)
            assert second.metric("loaded_tokens_total") > 1000
            assert ask(second, "beta-secret")[0] < 0.02
            assert ask(second, "alpha-secret", cache_salt="other")[0] == 0
            second.process.terminate()
            assert second.process.wait() == 0
    stored = b"".join(file.name.encode() + file.read_bytes() for file in tmp_path.glob("*/*"))
    digest = hashlib.sha256(b"alpha-secret")
    for secret in (b"alpha-secret", digest.digest(), digest.hexdigest().encode(), b"long story"):
        assert secret not in stored


def test_a_size_without_a_folder_is_refused():
    result = reins("serve", "any", "--cache-dir-size", "1G")
    assert (result.returncode, "needs --cache-dir" in result.stderr) == (1, True)
