apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../exec-probes
patches:
  - path: sidecar.yaml
  # With a target, it does nothing unless the component pooler comes before this one.
  - path: pooler-sidecar.yaml
    target: {kind: Deployment, name: pgpod-pooler}
