apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache-mirror
rules:
  # A kubelet's events show a pull that went past the proxy.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-image-cache-mirror
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-image-cache-mirror}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache-proxy, namespace: kuik-image-cache}
