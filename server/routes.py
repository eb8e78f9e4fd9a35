"""Every route. Those that take a body are plain functions, which `posts.py` runs in a thread."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Discriminator, Field, StrictInt, Tag

from parsers.cancellation import checkpoint
from server.dialects.chat_reply import ChatWriter
from server.dialects.chat_request import ChatRequest
from server.dialects.completions import CompletionRequest, CompletionWriter
from server.dialects.messages_reply import MessagesWriter
from server.dialects.messages_request import MessagesRequest
from server.dialects.responses_reply import ResponsesWriter
from server.dialects.responses_request import Item, ResponsesRequest, as_messages
from server.dialects.responses_store import History, ResponseStore
from server.dialects.writer import Json
from server.errors import ApiError
from server.options import ListOf, Wire
from server.posts import Generate, JsonRoute
from server.replies import encode, json_response
from server.service import Service

router = APIRouter(route_class=JsonRoute)
post = partial(router.post, response_model=None)
STARTED = int(time.time())
NOTES = """
Besides the standard fields, a reply has `interventions` (what steering did: `kind`, `reason`,
`enforced`). It may have `rejected_calls` (frames that were not delivered: `reason`, `text`) and
`adjustments` (what of the request was replaced, relaxed or dropped: `kind`, `param`, `reason`).
"""


def _service(http: Request) -> Service:
    service: Service = http.app.state.service
    return service


@router.get("/")
async def about(http: Request) -> Json:
    return {
        "name": "Reins",
        "description": "An OpenAI-compatible inference server for agents.",
        "version": http.app.version,
        "model": _service(http).name,
        "base_url": f"{http.base_url}v1",
        "docs": f"{http.base_url}docs",
    }


@post("/v1/chat/completions", description=f"{NOTES} A thought is in `reasoning`.")
def chat_completions(body: ChatRequest, http: Request) -> Generate:
    service = _service(http)
    prepared = service.preparer.chat(body.conversation(), body.asked(http.state.owner))
    return Generate(ChatWriter(service.name, prepared, body), body.stream)


def _history(body: ResponsesRequest, store: ResponseStore, owner: str) -> History:
    def resolved(item: Item) -> Item:
        checkpoint()
        return store.item(owner, item.id) if item.is_reference else item

    earlier = store.history(owner, body.previous_response_id) if body.previous_response_id else None
    return History(as_messages(list(map(resolved, body.input))), earlier)


@post("/v1/responses", description=f"{NOTES} Hosted tools are listed in `ignored_tools`.")
def responses(body: ResponsesRequest, http: Request) -> Generate:
    service, owner = _service(http), http.state.owner
    store = service.responses
    history = _history(body, store, owner)
    prepared = service.preparer.chat(body.conversation(history.all_messages()), body.asked(owner))
    keep = partial(store.keep, owner, history) if body.store else lambda _: None
    return Generate(ResponsesWriter(service.name, prepared, body, keep), body.stream)


@post("/v1/responses/input_tokens", description="The count is taken after any `truncation`.")
def input_tokens(body: ResponsesRequest, http: Request) -> Response:
    service, owner = _service(http), http.state.owner
    conversation = body.conversation(_history(body, service.responses, owner).all_messages())
    count = sum(map(len, service.preparer.chunks(conversation, body.asked(owner))))
    return json_response(encode({"object": "response.input_tokens", "input_tokens": count}))


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, http: Request) -> Response:
    return json_response(_service(http).responses.response(http.state.owner, response_id))


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, http: Request) -> Json:
    _service(http).responses.delete(http.state.owner, response_id)
    return {"id": response_id, "object": "response", "deleted": True}


@post("/v1/messages", description=f"{NOTES} Hosted tools are listed in `ignored_tools`.")
def messages(body: MessagesRequest, http: Request) -> Generate:
    service = _service(http)
    prepared = service.preparer.chat(body.conversation(), body.asked(http.state.owner))
    return Generate(MessagesWriter(service.name, prepared, body.ignored_tools), body.stream)


@post("/v1/messages/count_tokens")
def count_tokens(body: MessagesRequest, http: Request) -> Response:
    chunks = _service(http).preparer.chunks(body.conversation(), body.asked(http.state.owner))
    return json_response(encode({"input_tokens": sum(map(len, chunks))}))


@post("/v1/completions")
def completions(body: CompletionRequest, http: Request) -> Generate:
    service, asked = _service(http), body.asked(http.state.owner)
    scored = body.echo and body.logprobs is not None
    prepared = service.preparer.completion(body.prompt, body.answer(), asked, scored)
    decode = service.preparer.renderer.tokenizer.decode
    return Generate(CompletionWriter(service.name, prepared, body, decode), body.stream)


class TextToTokenize(Wire):
    prompt: str
    add_special_tokens: bool = Field(True, description="As /v1/completions does.")


class Tokens(Wire):
    tokens: ListOf[StrictInt]


Tokenizable = Annotated[
    Annotated[ChatRequest, Tag("Chat")] | Annotated[TextToTokenize, Tag("Text")],
    Discriminator(lambda body: "Chat" if "messages" in body else "Text"),
    Body(),
]


@post("/tokenize", description="Takes a `prompt`, or a whole chat request.")
def tokenize(body: Tokenizable, http: Request) -> Response:
    service, owner = _service(http), http.state.owner
    chunks: Iterable[Sequence[int]]
    if isinstance(body, ChatRequest):
        chunks = service.preparer.chunks(body.conversation(), body.asked(owner))
    else:
        tokenizer = service.preparer.renderer.tokenizer
        chunks = (ids for ids, _ in tokenizer.chunks(body.prompt, body.add_special_tokens, owner))
    # Millions of tokens as one list would take gigabytes, and hold the GIL for seconds.
    runs = [(",".join(map(str, ids)).encode(), len(ids)) for ids in chunks if ids]
    tokens, count = b",".join(text for text, _ in runs), sum(length for _, length in runs)
    reply = b'{"tokens":[%s],"count":%d,"max_model_len":%d}'
    return json_response(reply % (tokens, count, service.model.max_length))


@post("/detokenize")
def detokenize(body: Tokens, http: Request) -> Response:
    preparer = _service(http).preparer
    preparer.check_tokens(body.tokens, "tokens")
    return json_response(encode({"prompt": preparer.renderer.tokenizer.decode(body.tokens)}))


@router.get("/v1/models")
async def models(http: Request) -> Json:
    return {
        "object": "list",
        "data": [await model(name, http) for name in _service(http).settings.names],
    }


@router.get("/v1/models/{name:path}", description="Any name is the one loaded model.")
async def model(name: str, http: Request) -> Json:
    service = _service(http)
    name = name if name in service.settings.names else service.name
    described = {"id": name, "object": "model", "created": STARTED, "owned_by": "reins"}
    return described | {"max_model_len": service.model.max_length}


@router.get("/health")
async def health(http: Request) -> Json:
    _service(http).engine.prod()
    if reason := _service(http).unavailable:
        raise ApiError(reason, status=503)
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    return Response(
        generate_latest(_service(http).metrics.registry), media_type=CONTENT_TYPE_LATEST
    )


@router.get("/v1/loads", description="The load, as the SMG router reads it.")
async def loads(http: Request) -> Json:
    stats, capacity = _service(http).engine.stats, _service(http).model.cache_tokens
    load = {
        "dp_rank": 0,
        "num_running_reqs": sum(stats.running.values()),
        "num_waiting_reqs": stats.waiting,
        "num_used_tokens": stats.used_tokens,
        "max_total_num_tokens": capacity,
        "token_usage": stats.used_tokens / capacity,
    }
    return {"loads": [load]}
