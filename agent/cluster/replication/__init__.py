"""Whom this member streams from, and who must confirm its commits."""
