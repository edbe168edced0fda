"""All that touches Flink itself: its JVM, its planner, its jobs and their checkpoints."""
