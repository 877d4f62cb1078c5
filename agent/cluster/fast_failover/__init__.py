"""`PGPOD_FAST_FAILOVER`. It is imported only where that is set; `agent.rules.fast_failover` has the rules."""
