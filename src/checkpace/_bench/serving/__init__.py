"""A server's cold start against its system-level restore."""
