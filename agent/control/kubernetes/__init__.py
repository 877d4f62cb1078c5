"""The Kubernetes API as a lease store, and its Pods as the list of members."""
