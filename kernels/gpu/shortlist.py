"""The little that sampling needs of each row of logits."""

import torch
from torch import Tensor

from moeray.kernels.gpu.scratch import Scratch


def shortlist(logits: Tensor, count: int, sharpness: Tensor, scratch: Scratch) -> Tensor:
    """As `Ops.shortlist`. It reads nothing back, so the host does not wait."""
    ids = logits.topk(count, sorted=False).indices.sort().values
    listed = logits.gather(1, ids)
    floor = listed.amin(1, keepdim=True)
    # A listed token counts as 1, so that no peak drowns the rest in its rounding.
    rests = torch.full_like(sharpness, -count)
    for piece in logits.split(scratch.nbytes // sharpness.nbytes, 1):
        [weights] = scratch.take(torch.float32, (*sharpness.shape, piece.shape[1]))
        torch.sub(piece[:, None].expand_as(weights), floor[:, None], out=weights)
        rests += weights.clamp_(max=0).mul_(sharpness[:, :, None]).exp_().sum(2)
    return torch.cat([ids.float(), listed, floor, logits.amin(1, keepdim=True), rests], 1)
