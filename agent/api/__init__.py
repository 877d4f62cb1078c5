"""The HTTP API: its routes, their handlers, and the listener."""
