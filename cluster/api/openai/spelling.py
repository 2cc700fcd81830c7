"""Tokens as text, one at a time."""

from moeray.cluster.text import Tokenizer


def spell(tokenizer: Tokenizer, token: int, as_id: bool = False) -> str:
    """No two tokens are spelled alike, since spellings serve as keys."""
    data = tokenizer.token_bytes(token)
    if as_id or not data:
        return f"token_id:{token}"
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
