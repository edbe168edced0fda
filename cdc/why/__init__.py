"""Follows one row from its source to a view, and says why its item is stale, missing or right. It changes nothing.

inquiry.py reads the facts, with the bounded searches of events.py, and effects.py works out what a row should make.
verdicts.py judges them, and hidden.py says which of their values report.py may show.
"""
