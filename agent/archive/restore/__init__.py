"""Making a data directory from an archive."""
