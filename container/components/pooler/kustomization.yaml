# Needs the key pooler-password in the Secret pgpod. List this component before istio or linkerd.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - deployment.yaml
  - service.yaml
  - settings.yaml
patches:
  - path: members.yaml
