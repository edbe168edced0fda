def shout(row):
    return {**row, "text": row["text"].upper()}
