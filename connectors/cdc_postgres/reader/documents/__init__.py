"""Keeps documents up to date as their tables change. Start at updater.py."""
