"""Application-level checkpoints, timed during real training steps."""
