"""A running stream: its gate, its Flink job and its relay. Start at session.py."""
