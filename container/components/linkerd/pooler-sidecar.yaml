apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgpod-pooler
spec:
  template:
    metadata:
      annotations:
        linkerd.io/inject: enabled
        config.linkerd.io/opaque-ports: "5432"
        # Keeps a classic proxy running while open transactions end.
        config.alpha.linkerd.io/proxy-wait-before-exit-seconds: "35"
