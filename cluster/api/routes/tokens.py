"""/tokenize and /detokenize, in vLLM's shapes, and Messages' count of tokens."""

from fastapi import APIRouter
from pydantic import model_validator
from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.api.anthropic.request import MessagesRequest
from moeray.cluster.api.generation.writer import json_response
from moeray.cluster.api.openai.chat_request import ChatRequest, Message
from moeray.cluster.api.openai.writer import spell
from moeray.cluster.api.routes.endpoints import Endpoints
from moeray.cluster.api.routes.openapi import takes
from moeray.cluster.fields import Fields, Many


class TokenizeRequest(ChatRequest):
    prompt: str | None = None
    messages: Many[Message] = []
    add_special_tokens: bool = True  # to a `prompt`; a template writes its own
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> "TokenizeRequest":
        if (self.prompt is not None) == bool(self.messages):
            raise ValueError("Send either prompt or messages")
        return self


class DetokenizeRequest(Fields):
    model: str | None = None
    tokens: Many[int]


def token_routes(endpoints: Endpoints) -> APIRouter:
    routes, model = APIRouter(), endpoints.model

    def tokenized(body: TokenizeRequest) -> Response:
        prompt = body.conversation() if body.prompt is None else body.prompt
        tokens = model.render(prompt, any_length=True, add_bos=body.add_special_tokens).tokens
        spelled = [spell(model.tokenizer, t) for t in tokens] if body.return_token_strs else None
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": model.card.context,
                "tokens": tokens,
                "token_strs": spelled,
            }
        )

    def detokenized(body: DetokenizeRequest) -> Response:
        model.require_known(body.tokens)
        return json_response({"prompt": model.tokenizer.decode(body.tokens)})

    def counted(body: MessagesRequest) -> Response:
        tokens = model.render(body.conversation(), any_length=True).tokens
        return json_response({"input_tokens": len(tokens)})

    @routes.post("/v1/messages/count_tokens", openapi_extra=takes(MessagesRequest))
    async def count_tokens(request: Request) -> Response:
        return await endpoints.process(request, MessagesRequest, counted)

    @routes.post("/tokenize", openapi_extra=takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        return await endpoints.process(request, TokenizeRequest, tokenized)

    @routes.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        return await endpoints.process(request, DetokenizeRequest, detokenized)

    return routes
