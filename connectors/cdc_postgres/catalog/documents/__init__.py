"""Plans a document: its tables, and how a change to each leads to its keys. Start at planner.py."""
