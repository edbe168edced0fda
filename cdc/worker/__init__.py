"""Workers apply topics to views. A change passes through loop.py, consumer.py, feed.py and shaping.py."""
