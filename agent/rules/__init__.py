"""Every decision about roles, as functions of plain values: no I/O, no clock and no randomness."""
