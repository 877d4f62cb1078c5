"""Taking base backups, and removing old ones."""
