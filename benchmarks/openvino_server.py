"""OpenVINO GenAI as a peer for `race.py`. It has no server of its own, so this is a minimal one.

pip install openvino-genai optimum-intel[openvino]  # in a spare environment
opt_in_out --opt_out                                # no telemetry
optimum-cli export openvino -m MODEL --task text-generation-with-past --weight-format int4 FOLDER
python benchmarks/openvino_server.py FOLDER PORT
"""

import itertools
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openvino
import openvino_genai as genai
from transformers import AutoTokenizer

folder, port = sys.argv[1:]
scheduling = genai.SchedulerConfig()
scheduling.enable_prefix_caching, scheduling.cache_size = True, 4
pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU")
tokenizer = AutoTokenizer.from_pretrained(folder)
ids, arrived = itertools.count(), threading.Event()


def settings(body):
    config = genai.GenerationConfig(max_new_tokens=body["max_tokens"])
    config.set_eos_token_id(tokenizer.eos_token_id)
    config.ignore_eos = body.get("ignore_eos", False)
    if body.get("temperature"):
        config.do_sample, config.rng_seed = True, body["seed"]
        for name in ("temperature", "top_p", "top_k"):
            setattr(config, name, body[name])
    if shape := body.get("response_format"):
        schema = json.dumps(shape["json_schema"]["schema"])
        config.structured_output_config = genai.StructuredOutputConfig(json_schema=schema)
    return config


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": "openvino"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_dict=True, return_tensors="np"
        )["input_ids"]
        handle = pipeline.add_request(next(ids), openvino.Tensor(prompt), settings(body))
        arrived.set()
        while handle.get_status() == genai.GenerationStatus.RUNNING:
            time.sleep(0.05)
        tokens = handle.read_all()[0].generated_ids
        choice = {
            "delta": {"content": tokenizer.decode(tokens, skip_special_tokens=True)},
            "finish_reason": "length" if len(tokens) == body["max_tokens"] else "stop",
        }
        usage = {"prompt_tokens": prompt.size, "completion_tokens": len(tokens)}
        self.answer(f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n")

    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


ThreadingHTTPServer.request_queue_size = 64
server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
while arrived.wait():
    arrived.clear()
    while pipeline.has_non_finished_requests():
        pipeline.step()
