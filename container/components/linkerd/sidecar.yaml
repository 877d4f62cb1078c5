apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pgpod
spec:
  template:
    metadata:
      annotations:
        linkerd.io/inject: enabled
        config.linkerd.io/opaque-ports: "5432"
        # A classic proxy refuses new calls from SIGTERM on, and a stopping primary hands over by new calls.
        # Longer than PGPOD_STOP_TIMEOUT, and shorter than terminationGracePeriodSeconds.
        config.alpha.linkerd.io/proxy-wait-before-exit-seconds: "30"
