"""Restarts PostgreSQL on every member, one at a time. `agent.rules.restart` decides the order."""
