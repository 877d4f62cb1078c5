apiVersion: v1
kind: ServiceAccount
metadata:
  name: pgpod
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pgpod
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [pgpod]
    verbs: [get, list, watch, update, patch]
  # RBAC cannot limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # To find the members, and to move the label pgpod-role.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  # To tell of each change of primary. The agent works without it.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pgpod
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pgpod
subjects:
  - kind: ServiceAccount
    name: pgpod
