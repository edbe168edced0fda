def listed(row):
    if row["name"] == "broken":
        raise ValueError("it is broken")
    return None if row["name"] == "unlisted" else row


def contact(row):
    if refused := [value for value in row.values() if str(value).startswith("refused")]:
        raise ValueError(f"cannot use {refused[0]}")
    return {**row, "contact": f"<{row['email']}>"}
