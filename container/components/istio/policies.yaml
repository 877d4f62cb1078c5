apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: pgpod
spec:
  selector:
    matchLabels:
      pgpod-cluster: pgpod
  mtls:
    mode: STRICT
---
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: pgpod-pooler
spec:
  selector:
    matchLabels:
      pgpod-pooler: pgpod
  mtls:
    mode: STRICT
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: pgpod
spec:
  selector:
    matchLabels:
      pgpod-cluster: pgpod
  action: ALLOW
  rules:
    # Any workload of the mesh may try to log in to PostgreSQL. Narrow this to your applications.
    - from:
        - source:
            principals: ["*"]
      to:
        - operation:
            ports: ["5432"]
    # The API is for the members, an operator and poolers in this namespace. `serviceAccounts` needs Istio 1.25.
    - from:
        - source:
            serviceAccounts: [pgpod, pgpod-operator, pgpod-pooler]
      to:
        - operation:
            ports: ["8000"]
