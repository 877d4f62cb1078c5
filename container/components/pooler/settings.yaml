# An edit reaches the running poolers and does not replace them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pgpod-pooler
data:
  pgpod.yaml: |
    pgbouncer:
      # For each pair of database and role, on each pooler. Together they must fit into max_connections.
      default_pool_size: 20
