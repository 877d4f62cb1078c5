# The first step in adding Istio to a running cluster. List it after the component istio, and drop it once every member
# and client has a sidecar.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: security.istio.io/v1
      kind: PeerAuthentication
      metadata:
        name: pgpod
      spec:
        mtls:
          mode: PERMISSIVE
  - patch: |
      apiVersion: security.istio.io/v1
      kind: PeerAuthentication
      metadata:
        name: pgpod-pooler
      spec:
        mtls:
          mode: PERMISSIVE
  # Its rules name identities, which a caller in plain text does not have.
  - patch: |
      $patch: delete
      apiVersion: security.istio.io/v1
      kind: AuthorizationPolicy
      metadata:
        name: pgpod
