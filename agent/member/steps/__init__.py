"""The steps that the reconciler runs, one at a time. Only they start the server or change its data."""
