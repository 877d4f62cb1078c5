"""A standby cluster: its source, its leader, and the operations that make it writable and a standby again."""
