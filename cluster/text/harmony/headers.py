"""Harmony's markers, and the headers that they make."""

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")  # of a message; the last two end the reply too

NEXT = f"{ENDS[0]}{START}assistant"  # between two messages of a reply
ANALYSIS, COMMENTARY, FINAL = (CHANNEL + name for name in ("analysis", "commentary", "final"))
RECIPIENT, NAMESPACE = "to=", "functions."
