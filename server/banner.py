"""What the server says when it is ready."""

import json
import socket

from scheduler.messages import describe_size
from server.prompt.language import ModelText
from server.service import Service

_PATHS = {
    "tuned": "tuned",
    "stock": "stock (transformers' layers over our kernels; slower than the tuned path)",
    "plain": "plain PyTorch (no tuned kernels; several times slower)",
}


def base_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def banner(service: Service, text: ModelText, url: str) -> str:
    model = service.model
    key = ' -H "Authorization: Bearer $REINS_API_KEY"' if service.settings.api_keys else ""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    caveat = " (calls may not be read; see --format)" if text.doubt else ""
    if not text.has_template:
        caveat = " (the model has no chat template, so a plain one is used; see --chat-template)"
    cache = ", with an int8 KV cache" if model.int8_cache else ""
    graphs = ", with CUDA graphs" if model.graphs else ", without CUDA graphs"
    context = f"{model.max_length:,} tokens, in a KV cache of {model.cache_tokens:,}"
    if model.max_length < model.uncut_length:
        context = (
            f"{model.max_length:,} tokens, cut by memory from {model.uncut_length:,} "
            "(see --kv-cache-memory)"
        )
    states = ""
    if model.state_slots:
        states = (
            f"  states   {model.state_slots} slots, of which {model.most_running} can run at once\n"
        )
    tiers = []
    if model.tiers.host_memory:
        tiers.append(f"up to {describe_size(model.tiers.host_memory)} of host memory")
    if model.tiers.folder:
        tiers.append(f"up to {describe_size(model.tiers.folder_size)} in {model.tiers.folder}")
    saved = f"  saved    {', and '.join(tiers)}\n" if tiers else ""
    return (
        f"Reins is serving {service.name} at {url}\n"
        f"  format   {text.language.format.name}{caveat}\n"
        f"  thinks   {text.thinks}\n"
        f"  device   {model.device}, {model.dtype}{cache}\n"
        f"  weights  {model.format}\n"
        f"  path     {_PATHS[model.path]}{'' if model.device == 'cpu' else graphs}\n"
        f"  context  {context}\n"
        f"{states}{saved}Try it:\n  curl {url}/chat/completions{key} -d '{body}'"
    )
