# As podmonitor.yaml, for the poolers.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: pgpod-pooler
spec:
  selector:
    matchExpressions:
      - {key: pgpod-pooler, operator: Exists}
  podMetricsEndpoints:
    - port: status
      path: /metrics
      interval: 15s
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
        - {sourceLabels: [__meta_kubernetes_pod_label_pgpod_pooler], targetLabel: pgpod_cluster}
