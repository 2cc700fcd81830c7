"""What a feed-forward does between its matrices."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Activation:
    """gate * sigmoid(gain * gate) * (up + shift)

    First the gate is capped at `limit`, and up is held within it on both sides.
    """

    limit: float = math.inf
    gain: float = 1.0
    shift: float = 0.0


SWIGLU = Activation()
