# Add this to the component network-policy under Istio's ambient mode or Linkerd.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network-policy.yaml
