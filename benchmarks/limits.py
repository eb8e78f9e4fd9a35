"""Each limit just past its value, and large requests at one and ten times the usual size.

python -m benchmarks.limits PID [URL]      # PID is the server's, for its memory
"""

import json
import random
import sys
import time
import urllib.error
from pathlib import Path

from benchmarks.client import OPENER, URL, user
from benchmarks.race import passage
from server import limits
from tests.serving import function
from tests.test_limits import HELLO, SIZED

PROCESS, SERVER = Path("/proc", sys.argv[1]), (sys.argv[2:] or [URL])[0]


def megabytes(name):
    return int((PROCESS / "status").read_text().partition(f"{name}:")[2].split()[0]) >> 10


def attempt(name, path, fields):
    body = json.dumps(HELLO | fields).encode()
    (PROCESS / "clear_refs").write_text("5")  # resets the peak
    before, started = megabytes("VmRSS"), time.perf_counter()
    try:
        with OPENER.open(SERVER + path, body) as response:
            status = response.read() and response.status
    except urllib.error.HTTPError as refusal:
        status = refusal.code
    except OSError:  # it was refused while we were still sending
        status = "closed"
    seconds, growth = time.perf_counter() - started, megabytes("VmHWM") - before
    print(f"{name:32} {status} in {seconds:6.3f} s, +{growth} MiB")


for name, (limit, fields) in (
    SIZED | {"body": (limits.BODY_BYTES, lambda n: {"extra": "a" * n})}
).items():
    attempt(f"{name} past {limit}", "/v1/chat/completions", fields(limit + 1))
for scale in (1, 10):
    history = {"messages": [user(passage(random.Random(n), 5000)) for n in range(200 * scale)]}
    attempt(f"{scale} MB history, tokenised", "/tokenize", history)
    attempt(f"{scale} MB history, too long", "/v1/chat/completions", history)
    tools = [
        function(f"f{n}", {f"p{n}_{k}": {"type": "string"} for k in range(8)})
        for n in range(50 * scale)
    ]
    attempt(f"{len(tools)} tools, tokenised", "/tokenize", {"tools": tools})
    schema = {"properties": {f"key{n}": {"enum": [n, str(n)]} for n in range(200 * scale)}}
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    attempt(
        f"{200 * scale} properties, enforced", "/v1/chat/completions", {"response_format": shape}
    )
