"""Identifiers in OpenAI's style."""

import secrets


def new_id(prefix: str) -> str:
    # Short enough that `item_<response id>` stays within OpenAI's 32 characters for an item id.
    return f"{prefix}_{secrets.token_hex(10)}"
