apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-remote-sync
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-remote-sync
rules:
  - apiGroups: [config.porch.kpt.dev]
    resources: [remoterootsyncsets]
    verbs: [list, watch, patch]
  - apiGroups: [config.porch.kpt.dev]
    resources: [remoterootsyncsets/status]
    verbs: [patch]
  # Credentials are read by name. `list` is for selectors, which read metadata only.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list]
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters]
    verbs: [get, list]
  - apiGroups: [container.cnrm.cloud.google.com]
    resources: [containerclusters]
    verbs: [get, list]
  # Values are read by name, in the resource's own namespace.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
  - apiGroups: [image.toolkit.fluxcd.io]
    resources: [imagepolicies]
    verbs: [get]
  # The pre-flight has the local cluster's images cached.
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages]
    verbs: [get, create, patch]
  # A package is applied to the local cluster as the ServiceAccount that its resource names.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, list, impersonate]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The pre-flight refuses what is withdrawn.
  - apiGroups: [kuik.dev]
    resources: [imagewithdrawals]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-remote-sync
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-remote-sync}
subjects:
  - {kind: ServiceAccount, name: kuik-remote-sync}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuik-remote-sync
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  # The inventories.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, delete]
  # The stored copies of packages.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuik-remote-sync
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuik-remote-sync}
subjects:
  - {kind: ServiceAccount, name: kuik-remote-sync}
