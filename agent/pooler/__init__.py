"""`pgpod pooler`: supervises PgBouncer, and keeps it pointed at the primary. It knows members only by their API."""
