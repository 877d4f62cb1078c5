# Egress stays open: the addresses of the API server, DNS and the archive differ in every cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pgpod
spec:
  podSelector:
    matchLabels:
      pgpod-cluster: pgpod
  policyTypes: [Ingress]
  ingress:
    # Members replicate on one port and agree on roles on the other. They need both.
    - from:
        - podSelector:
            matchLabels: {pgpod-cluster: pgpod}
        - podSelector:
            matchLabels: {pgpod-operator: pgpod}
        - podSelector:
            matchLabels: {pgpod-pooler: pgpod}
      ports:
        - port: 5432
        - port: 8000
    - from:
        - podSelector:
            matchLabels: {pgpod-client: pgpod}
      ports:
        - port: 5432
    # Prometheus: directly, or through Istio's merged metrics.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 8000
        - port: 15020
---
# Poolers must not let in a client that the members would keep out. Without the component pooler it selects nothing.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pgpod-pooler
spec:
  podSelector:
    matchLabels:
      pgpod-pooler: pgpod
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {pgpod-client: pgpod}
      ports:
        - port: 5432
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 8000
        - port: 15020
