apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache-mirror
rules:
  # A kubelet's events show a pull that went past the proxy. The proxy's own give an error that the mirror has hidden.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  # CRI-O has no mirror for all registries, so each repository is named.
  - apiGroups: [kuik.enix.io]
    resources: [repositories]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-image-cache-mirror
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-image-cache-mirror}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache-proxy, namespace: kuik-image-cache}
