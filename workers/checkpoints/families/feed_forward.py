"""The three arrangements of what follows attention: no experts, routed ones, or DeepSeek's."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from moeray.kernels.activation import SWIGLU, Activation
from moeray.workers.checkpoints.files import Fields
from moeray.workers.spec import NO_ROUTING, Routing


@dataclass(frozen=True)
class FeedForward:
    routing: Routing
    expert_width: int = 0
    shared_width: int = 0
    dense_layers: int = 0
    dense_width: int = 0
    shared_gate: bool = False  # a sigmoid of the input scales the shared experts
    biased: bool = False  # the router, and each matrix of the routed experts
    activation: Activation = SWIGLU


def dense(config: Fields) -> FeedForward:
    layers, width = config.positive("num_hidden_layers"), config.positive("intermediate_size")
    return FeedForward(NO_ROUTING, dense_layers=layers, dense_width=width)


def routed(
    config: Fields, width: str, scoring: Literal["softmax", "sigmoid"], normalize: bool = True
) -> FeedForward:
    """Only routed experts, in every layer. `width` is the key that holds theirs."""
    experts = config.positive("num_experts" if "num_experts" in config else "num_local_experts")
    routing = Routing(experts, config.positive("num_experts_per_tok"), scoring, normalize)
    return FeedForward(routing, config.positive(width))


def routed_from_gguf(keys: Fields) -> dict[str, Any]:
    return {
        "num_experts": keys.positive("expert_count"),
        "num_experts_per_tok": keys.positive("expert_used_count"),
    }


def shared_and_routed(config: Fields) -> FeedForward:
    """Some dense layers, and then shared experts beside the routed ones."""
    config.require("moe_layer_freq", 1)
    if "mlp_layer_types" in config:  # any other order shows as a missing tensor
        dense_layers = config.get("mlp_layer_types", list).count("dense")
    else:
        dense_layers = config.count("first_k_dense_replace")
    width = config.positive("moe_intermediate_size")
    return FeedForward(
        _routing_in_groups(config),
        expert_width=width,
        shared_width=width * config.count("n_shared_experts"),
        dense_layers=dense_layers,
        dense_width=config.positive("intermediate_size"),
    )


def shared_and_routed_from_gguf(
    keys: Fields, biased: bool, groups: int = 1, kept: int = 1
) -> dict[str, Any]:
    """The other arguments stand in for keys that a file lacks. Only sigmoid routers have a bias."""
    keys.require("expert_gating_func", 0, 1, 2)
    gating = keys.get("expert_gating_func", int, 0)
    sigmoid = gating == 2 if gating else biased
    return {
        "first_k_dense_replace": keys.get("leading_dense_block_count", int, 0),
        "moe_intermediate_size": keys.positive("expert_feed_forward_length"),
        "n_routed_experts": keys.positive("expert_count"),
        "n_shared_experts": keys.get("expert_shared_count", int, 0),
        "num_experts_per_tok": keys.positive("expert_used_count"),
        "scoring_func": "sigmoid" if sigmoid else "softmax",
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy",
        "n_group": keys.get("expert_group_count", int, groups),
        "topk_group": keys.get("expert_group_used_count", int, kept),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 1.0),
    }


def clamped(config: Fields, default: float) -> Activation:
    """A limit of 0 is none."""
    if (limit := config.get("swiglu_limit", float, default)) < 0:
        raise config.invalid("swiglu_limit", "zero or more")
    return Activation(limit) if limit else SWIGLU


def limit_from_gguf(keys: Fields) -> Any:
    """It is given for each layer, and again for the shared experts."""
    routed = keys.get("swiglu_clamp_exp", list, []) or [0]
    if any(limit != routed[0] for limit in routed + keys.get("swiglu_clamp_shexp", list, [])):
        raise keys.invalid("swiglu_clamp_exp", "one limit for every layer and the shared experts")
    return routed[0]


def _routing_in_groups(config: Fields) -> Routing:
    config.require("scoring_func", "softmax", "sigmoid")
    config.require("topk_method", "greedy", "group_limited_greedy", "noaux_tc")
    method = config.get("topk_method", str, "noaux_tc")
    routing = Routing(
        experts=config.positive("n_routed_experts"),
        active=config.positive("num_experts_per_tok"),
        scoring="softmax" if config.get("scoring_func", str, "") == "softmax" else "sigmoid",
        normalize=config.get("norm_topk_prob", bool, True),
        scale=config.get("routed_scaling_factor", float, 1.0),
    )
    groups = config.get("n_group", int, 1)
    if method == "greedy" or groups <= 1 or routing.active >= routing.experts:
        return routing
    kept, best = config.positive("topk_group"), 2 if method == "noaux_tc" else 1
    size, extra = divmod(routing.experts, groups)
    if extra or size < best:
        raise config.invalid("n_group", f"a divisor of {routing.experts}, {best} or more to each")
    if kept > groups or kept * size < routing.active:
        raise config.invalid("topk_group", f"enough of {groups} groups for the active experts")
    return replace(routing, groups=groups, kept_groups=kept, group_best=best)
