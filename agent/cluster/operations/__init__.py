"""Procedures that a caller or a failover starts, and the runner that lets one at a time change roles."""
