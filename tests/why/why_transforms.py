import os

from cdc import TransientError


def listed(row):
    if row["name"] == "broken":
        raise ValueError("it is broken")
    return None if row["name"] == "unlisted" else row


def contact(row):
    if "CONTACTS_ARE_DOWN" in os.environ and row["email"]:
        raise TransientError(f"cannot reach {row['email']}")
    if refused := [value for value in row.values() if str(value).startswith("refused")]:
        raise ValueError(f"cannot use {refused[0]}")
    spread = {name: each for value in row.values() if isinstance(value, dict) for name, each in value.items()}
    return {**row, **spread, "contact": f"<{row['email']}>"}
