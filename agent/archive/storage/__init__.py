"""Where the archive lies, what it holds, and who may write to it."""
