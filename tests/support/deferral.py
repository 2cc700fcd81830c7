"""Deferred experts, in a transformers model."""

import copy

import torch


def deferring(model, count):
    """A copy in which each token's `count` lightest experts add to the next layer's output."""
    model, owed = copy.deepcopy(model), []
    blocks = [layer.mlp.experts for layer in model.model.layers if hasattr(layer.mlp, "experts")]

    def delayed(compute, count):
        def forward(hidden, ids, weights):
            lightest = weights.topk(count, largest=False).indices
            on_time = weights.scatter(1, lightest, torch.zeros_like(weights))
            total = compute(hidden, ids, on_time) + (owed.pop() if owed else 0)
            if count:
                owed.append(compute(hidden, ids, weights - on_time))
            return total

        return forward

    for block in blocks:
        block.forward = delayed(block.forward, 0 if block is blocks[-1] else count)
    return model
