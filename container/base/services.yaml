# The agent has no right to touch a Service: a change of primary only moves a label on the pods.
# Istio takes each port's protocol from the prefix of its name.

# Gives each member a DNS name, even before it is ready. Under strict mTLS only the ports declared here can be reached.
apiVersion: v1
kind: Service
metadata:
  name: pgpod
  labels:
    pgpod-cluster: pgpod
spec:
  type: ClusterIP
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    pgpod-cluster: pgpod
  ports:
    - {name: tcp-postgres, port: 5432, targetPort: postgres}
    - {name: http-status, port: 8000, targetPort: status}
---
apiVersion: v1
kind: Service
metadata:
  name: pgpod-rw
  labels:
    pgpod-cluster: pgpod
spec:
  type: ClusterIP
  selector:
    pgpod-cluster: pgpod
    pgpod-role: primary
  ports:
    - {name: tcp-postgres, port: 5432, targetPort: postgres}
    - {name: http-status, port: 8000, targetPort: status}
---
apiVersion: v1
kind: Service
metadata:
  name: pgpod-ro
  labels:
    pgpod-cluster: pgpod
spec:
  type: ClusterIP
  selector:
    pgpod-cluster: pgpod
    pgpod-role: replica
  ports:
    - {name: tcp-postgres, port: 5432, targetPort: postgres}
    - {name: http-status, port: 8000, targetPort: status}
