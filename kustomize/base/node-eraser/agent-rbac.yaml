apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-node-eraser-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-node-eraser-agent
rules:
  # The agent keeps every image that a pod on its node names.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # It also keeps what the image cache has had its node pull ahead.
  - apiGroups: [kuik.enix.io]
    resources: [imagepeers]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-node-eraser-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-node-eraser-agent}
subjects:
  - {kind: ServiceAccount, name: kuik-node-eraser-agent}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuik-node-eraser-agent
rules:
  # The exclusion lists.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuik-node-eraser-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuik-node-eraser-agent}
subjects:
  - {kind: ServiceAccount, name: kuik-node-eraser-agent}
