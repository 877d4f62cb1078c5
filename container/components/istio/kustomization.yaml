apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - policies.yaml
components:
  - ../exec-probes
patches:
  - path: sidecar.yaml
