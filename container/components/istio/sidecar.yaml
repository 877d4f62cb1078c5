apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pgpod
spec:
  template:
    metadata:
      labels:
        sidecar.istio.io/inject: "true"
      annotations:
        # A native sidecar starts before the agent and stops after it.
        sidecar.istio.io/nativeSidecar: "true"
        # This keeps a classic sidecar running too. It would otherwise exit 5s after SIGTERM, during a handover.
        proxy.istio.io/config: |
          holdApplicationUntilProxyStarts: true
          terminationDrainDuration: 30s
        # The sidecar merges these into its own metrics, which a Prometheus outside the mesh can scrape.
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
