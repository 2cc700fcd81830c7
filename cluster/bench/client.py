"""Completions from token ids, checked against what was asked."""

import json
from collections.abc import Sequence
from typing import Any

import httpx

from moeray.workers.errors import UserError


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._http = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=10),  # a deep prefill can take hours
            limits=httpx.Limits(max_keepalive_connections=0),  # some servers drop idle ones
            trust_env=False,  # a proxy's time is not the server's
        )
        card = self._call("GET", "/v1/models")["data"][0]
        self.model: str = card["id"]
        self._has_slots = card.get("owned_by") == "llamacpp"

    def complete(self, prompt: Sequence[int], new_tokens: int, same_slot: bool = False) -> int:
        """Generate exactly `new_tokens`, and return how many prompt tokens were cached.

        llama.cpp and its forks cache by slot, and may choose one that lacks a shared prefix.
        """
        body = {
            "model": self.model,
            "prompt": list(prompt),
            "max_tokens": new_tokens,
            "temperature": 1,
            "ignore_eos": True,
        }
        if same_slot and self._has_slots:
            body["id_slot"] = 0
        reply = self._call("POST", "/v1/completions", body)
        usage = reply["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), new_tokens):
            raise UserError(
                f"Asked for {len(prompt)} + {new_tokens} tokens, but the server counted "
                f"{usage['prompt_tokens']} + {usage['completion_tokens']}. "
                "Give it a larger context, and check that it honours ignore_eos."
            )
        if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            return int(cached)
        if "prompt_n" in reply.get("timings", {}):  # older forks of llama.cpp
            return len(prompt) - int(reply["timings"]["prompt_n"])
        raise UserError(
            "The server does not say how many tokens were cached, so its speed cannot be trusted. "
            "Have it report usage.prompt_tokens_details."
        )

    def _call(self, method: str, path: str, body: Any = None) -> Any:
        try:
            response = self._http.request(method, path, json=body)
        except httpx.TransportError as error:
            raise UserError(
                f"No answer from {self._http.base_url} ({error}). Check the URL and the server."
            ) from error
        if response.is_error:
            raise UserError(f"{path} gave {response.status_code}: {response.text[:500]}")
        try:
            return json.loads(response.text)  # random weights can write broken UTF-8
        except ValueError:
            raise UserError(f"{response.url} does not speak OpenAI's API. Check the URL.") from None
