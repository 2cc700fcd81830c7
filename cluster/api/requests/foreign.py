"""The fields of other servers: which are ours by another name, and which cannot be honoured."""

import logging
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from moeray.cluster.api.errors import ApiError
from moeray.cluster.fields import Json

MOST_NOTED = 256

# Our name, then the others, in order of precedence.
SPELLINGS = {
    "max_tokens": (
        *("max_completion_tokens", "max_output_tokens", "max_tokens"),
        *("n_predict", "max_new_tokens", "num_predict"),
    ),
    "min_tokens": ("min_tokens", "min_new_tokens"),
    "n": ("n", "n_cmpl"),
    "seed": ("seed", "random_seed", "sampling_seed"),
    "include_stop_str_in_output": ("include_stop_str_in_output", "no_stop_trim"),
    "guided_json": ("guided_json", "json_schema"),
    "guided_regex": ("guided_regex", "regex"),
    "guided_grammar": ("guided_grammar", "grammar", "ebnf"),
    "thinking_token_budget": (
        *("thinking_token_budget", "thinking_budget"),
        *("thinking_budget_tokens", "reasoning_budget_tokens"),
    ),
}

# Where a route does not take one of these, it is refused, unless its value asks for nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    # Those that only some of our routes take.
    **dict.fromkeys(["messages", "input", "tools"], ([],)),
    **dict.fromkeys(["prompt", "suffix", "system", "instructions"], ("",)),
    **dict.fromkeys(["echo", "logprobs", "top_logprobs", "continue_final_message"], (0,)),
    **dict.fromkeys(["n", "n_cmpl", "add_generation_prompt"], (1,)),
    **dict.fromkeys(["n_indent", "add_special_tokens"], (0,)),
    **dict.fromkeys(["output_config", "text"], ({},)),
    "t_max_predict_ms": (0,),
    "tool_choice": ("auto", "none"),
    "parallel_tool_calls": (0, 1),  # on a route that has no tools
    # OpenAI's
    **dict.fromkeys(["audio", "conversation", "moderation", "web_search_options"], ()),
    "background": (False,),
    "best_of": (1,),
    "function_call": ("auto", "none"),
    "functions": ([],),
    "modalities": (["text"],),
    "previous_response_id": ("",),
    # Anthropic's
    "compaction": (),
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    "thread": ({"type": "create"},),
    # llama-server's
    **dict.fromkeys(["dry_multiplier", "dynatemp_range", "xtc_probability", "mirostat"], (0,)),
    **dict.fromkeys(["n_probs", "post_sampling_probs", "return_tokens", "grammar_lazy"], (0,)),
    **dict.fromkeys(["n_keep", "n_discard", "top_a", "mirostat_mode"], (0,)),
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z"], (1,)),
    **dict.fromkeys(["lora", "grammar_triggers", "preserved_tokens"], ([],)),
    "adaptive_target": (),
    "min_keep": (0, 1),
    "reasoning_budget_message": ("",),
    "reasoning_format": ("auto", "deepseek"),
    "top_n_sigma": (0,),
    # vLLM's and SGLang's
    **dict.fromkeys(["chat_template", "guided_whitespace_pattern", "structural_tag"], ("",)),
    **dict.fromkeys(["allowed_token_ids", "bad_words", "logprob_token_ids", "documents"], ([],)),
    **dict.fromkeys(["logits_processors", "custom_logit_processor", "stop_regex"], ([],)),
    **dict.fromkeys(["prompt_embeds", "prompt_logprobs", "repetition_detection", "lora_path"], ()),
    **dict.fromkeys(["use_beam_search", "return_token_ids", "return_prompt_text"], (False,)),
    **dict.fromkeys(["watermarking", "return_hidden_states"], (False,)),
    **dict.fromkeys(["kv_transfer_params", "vllm_xargs"], ({},)),
    "separate_reasoning": (True,),
    "truncate_prompt_tokens": (),
}
OFF_IF_NEGATIVE = ("adaptive_target", "top_n_sigma", "t_max_predict_ms")

# These cannot change a reply: they are about billing, speed or transport, or tune a refused field.
IDLE = frozenset(
    """
    user metadata client_metadata store service_tier safety_identifier prediction priority speed
    request_id session_id inference_geo billing_policy diagnostics fallbacks fallback_credit_token
    user_profile_id workspace_id server_timeout_minutes container access_programs storage_routing
    background_options image max_tool_calls truncation context_management cache_control betas
    prompt_cache_options prompt_cache_retention cache_prompt id_slot n_cache_reuse backend_sampling
    stream_options stream_interval stream_reasoning timings_per_token verbose
    sse_ping_interval response_fields t_max_prompt_ms reasoning_control
    dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers dynatemp_exponent
    xtc_threshold mirostat_tau mirostat_eta adaptive_decay length_penalty truncation_side
    guided_decoding_backend spaces_between_special_tokens media_io_kwargs mm_processor_kwargs
    """.split()  # noqa: SIM905
)

log = logging.getLogger(__name__)
_noted: set[str] = set()


def check_untaken(fields: Json, taken: Collection[str]) -> None:
    for name in fields.keys() & REFUSED.keys() - set(taken):
        if not _asks_nothing(name, fields[name]):
            raise ApiError(400, f"{name} is not supported on this route. Leave it out.", param=name)
    for name in fields.keys() - REFUSED.keys() - IDLE - set(taken):
        note_once("The field %r is not known, and is ignored.", name)


def _asks_nothing(name: str, value: Any) -> bool:
    values = [value]
    with suppress(ValueError):  # "0" and "false" count as they do in our own fields
        values.append(from_json(value.encode()) if isinstance(value, str) else value)
    is_off = name in OFF_IF_NEGATIVE and isinstance(values[-1], int | float) and values[-1] < 0
    return is_off or any(value in (None, *REFUSED[name]) for value in values)


def note_once(message: str, name: str) -> None:
    if len(_noted) < MOST_NOTED and (key := message + name[:100]) not in _noted:
        _noted.add(key)
        log.warning(message, name[:100])
