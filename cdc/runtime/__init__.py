"""What every process needs: supervision, heartbeats, signals, logging and memory."""
