"""Pure functions for readiness checks, sidecar detection and diagnosing failed calls. They do not import the agent."""
