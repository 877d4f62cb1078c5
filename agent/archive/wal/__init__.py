"""WAL on its way to and from the archive."""
