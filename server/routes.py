"""Every route."""

import asyncio
import time
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Discriminator, Field, StrictInt, Tag

from server.bodies import JsonResponse, JsonRoute
from server.conversation import Conversation
from server.dialects.chat_reply import ChatWriter
from server.dialects.chat_request import ChatRequest
from server.dialects.completions import CompletionRequest, CompletionWriter
from server.dialects.messages_reply import MessagesWriter
from server.dialects.messages_request import MessagesRequest
from server.dialects.responses_reply import ResponsesWriter
from server.dialects.responses_request import ResponsesRequest, as_messages
from server.dialects.writer import Json
from server.errors import ApiError
from server.options import Options, Wire
from server.service import Service

router = APIRouter(route_class=JsonRoute)
STARTED = int(time.time())
NOTES = """
Besides the standard fields, a reply has `interventions` (what steering did: `kind`, `reason`,
`enforced`). It may have `rejected_calls` (frames that were not delivered: `reason`, `text`) and
`adjustments` (what of the request was replaced or relaxed: `kind`, `param`, `reason`).
"""


def _service(http: Request) -> Service:
    service: Service = http.app.state.service
    return service


@router.post("/v1/chat/completions", description=f"{NOTES} A thought is in `reasoning`.")
async def chat_completions(body: ChatRequest, http: Request) -> Response:
    service = _service(http)
    prepared = await service.prepare(body.conversation(), body.asked(http.state.owner))
    return await service.reply(http, ChatWriter(service.name, prepared, body), body.stream)


@router.post("/v1/responses", description=f"{NOTES} Hosted tools are listed in `ignored_tools`.")
async def responses(body: ResponsesRequest, http: Request) -> Response:
    service, owner = _service(http), http.state.owner
    store = service.responses
    history = store.history(owner, body.previous_response_id) if body.previous_response_id else []
    history = history + as_messages(
        [store.item(owner, i.id) if i.is_reference else i for i in body.input]
    )
    prepared = await service.prepare(body.conversation(history), body.asked(owner))
    keep = partial(store.keep, owner, history) if body.store else lambda _: None
    return await service.reply(
        http, ResponsesWriter(service.name, prepared, body, keep), body.stream
    )


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, http: Request) -> Json:
    return _service(http).responses.response(http.state.owner, response_id)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, http: Request) -> Json:
    _service(http).responses.delete(http.state.owner, response_id)
    return {"id": response_id, "object": "response", "deleted": True}


@router.post("/v1/messages", description=f"{NOTES} Hosted tools are listed in `ignored_tools`.")
async def messages(body: MessagesRequest, http: Request) -> Response:
    service = _service(http)
    prepared = await service.prepare(body.conversation(), body.asked(http.state.owner))
    writer = MessagesWriter(service.name, prepared, body.ignored_tools)
    return await service.reply(http, writer, body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesRequest, http: Request) -> Json:
    return {"input_tokens": len(await _prompt(_service(http), body.conversation(), body))}


@router.post("/v1/completions")
async def completions(body: CompletionRequest, http: Request) -> Response:
    service, asked = _service(http), body.asked(http.state.owner)
    scored = body.echo and body.logprobs is not None
    preparer = service.preparer
    prepared = await asyncio.to_thread(
        preparer.completion, body.prompt, body.answer(), asked, scored
    )
    writer = CompletionWriter(service.name, prepared, body, preparer.renderer.tokenizer.decode)
    return await service.reply(http, writer, body.stream)


class TextToTokenize(Wire):
    prompt: str
    add_special_tokens: bool = Field(True, description="As /v1/completions does.")


class Tokens(Wire):
    tokens: list[StrictInt]


Tokenizable = Annotated[
    Annotated[ChatRequest, Tag("Chat")] | Annotated[TextToTokenize, Tag("Text")],
    Discriminator(lambda body: "Chat" if "messages" in body else "Text"),
    Body(),
]


@router.post("/tokenize", description="Takes a `prompt`, or a whole chat request.")
async def tokenize(body: Tokenizable, http: Request) -> Response:
    service = _service(http)
    if isinstance(body, ChatRequest):
        tokens = await _prompt(service, body.conversation(), body)
    else:
        encode = service.preparer.renderer.tokenizer.encode
        tokens = await service.tokenize(
            partial(encode, body.prompt, None, add_special_tokens=body.add_special_tokens)
        )
    return JsonResponse(
        {"tokens": tokens, "count": len(tokens), "max_model_len": service.model.max_length}
    )


@router.post("/detokenize")
async def detokenize(body: Tokens, http: Request) -> Json:
    preparer = _service(http).preparer
    preparer.check_tokens(body.tokens, "tokens")
    return {"prompt": await asyncio.to_thread(preparer.renderer.tokenizer.decode, body.tokens)}


async def _prompt(service: Service, conversation: Conversation, options: Options) -> list[int]:
    def render() -> list[int]:
        conversation.check()
        return service.preparer.renderer.prompt(
            conversation, options.chat_template_kwargs, None
        ).tokens

    return await service.tokenize(render)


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
        "num_running_reqs": stats.running,
        "num_waiting_reqs": stats.waiting,
        "num_used_tokens": stats.used_tokens,
        "max_total_num_tokens": capacity,
        "token_usage": stats.used_tokens / capacity,
    }
    return {"loads": [load]}
