"""Keys for two teams and an operator, and the file that holds them."""

SUPPORT, SALES, OPERATOR = "support-0123456789", "sales-0123456789", "operator-0123456789"


def toml(**teams):
    """Each team is its key and its limit, or None."""
    return "".join(
        f"[{name}]\nkey = '{key}'\n" + ("" if limit is None else f"max_sessions = {limit}\n")
        for name, (key, limit) in teams.items()
    )
