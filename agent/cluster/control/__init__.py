"""The control planes, which alone grant the permit to write: the settings, an operator, or a Lease."""
