"""PostgreSQL's configuration: what the user set, and what the role adds."""
