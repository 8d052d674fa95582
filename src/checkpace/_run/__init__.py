"""Run: a Pacer and a Store around a training loop."""
