apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-tag-policy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-tag-policy
rules:
  - apiGroups: [image.toolkit.fluxcd.io]
    resources: [imagerepositories, imagepolicies]
    verbs: [list, watch, patch]
  - apiGroups: [image.toolkit.fluxcd.io]
    resources: [imagerepositories/status, imagepolicies/status]
    verbs: [patch]
  # Their labels decide accessFrom.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Read by name, in the namespace of the ImageRepository.
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get]
  # For spec.cache, where the image cache is installed.
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # What is withdrawn is not chosen.
  - apiGroups: [kuik.dev]
    resources: [imagewithdrawals]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-tag-policy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-tag-policy}
subjects:
  - {kind: ServiceAccount, name: kuik-tag-policy}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuik-tag-policy
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuik-tag-policy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuik-tag-policy}
subjects:
  - {kind: ServiceAccount, name: kuik-tag-policy}
