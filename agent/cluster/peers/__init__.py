"""The other members: where they are, what they say, and what this one answers."""
