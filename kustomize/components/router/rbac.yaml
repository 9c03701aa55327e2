apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-image-cache-router
  namespace: kuik-image-cache
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache-router
# It reads no pull secret.
rules:
  # Patching moves a pod between its names.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [nodes, namespaces]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages, imagepeers]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [kuik-image-cache, zz-kuik-image-cache]
    verbs: [list, watch]
  # No pod is moved to what is withdrawn.
  - apiGroups: [kuik.dev]
    resources: [imagewithdrawals]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-image-cache-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-image-cache-router}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache-router, namespace: kuik-image-cache}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuik-image-cache-router
  namespace: kuik-image-cache
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  # The certificate that the controller issues.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kuik-image-cache-webhook]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuik-image-cache-router
  namespace: kuik-image-cache
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuik-image-cache-router}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache-router, namespace: kuik-image-cache}
