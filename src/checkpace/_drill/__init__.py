"""Interrupt a real training command, relaunch it, and judge its recovery."""
