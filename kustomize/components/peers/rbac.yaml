apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache-peers
rules:
  # Patching gives a node its orders to pull ahead.
  - apiGroups: [kuik.enix.io]
    resources: [imagepeers]
    verbs: [list, watch, patch]
  # It lifts the start-up taint of a node whose proxy never comes up.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-image-cache-peers
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-image-cache-peers}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache, namespace: kuik-image-cache}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache-peers-proxy
# policies.yaml confines these writes to the proxy's own node.
rules:
  - apiGroups: [kuik.enix.io]
    resources: [imagepeers]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [kuik.enix.io]
    resources: [imagepeers/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-image-cache-peers-proxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-image-cache-peers-proxy}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache-proxy, namespace: kuik-image-cache}
