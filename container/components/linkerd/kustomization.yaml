apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../exec-probes
patches:
  - path: sidecar.yaml
