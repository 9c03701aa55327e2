apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-image-cache
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache
rules:
  # Patching moves a pod between its names. A list by node tells whose pull a request is.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes, namespaces]
    verbs: [list, watch]
  # The images of workloads are cached before there is a pod.
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets, replicasets]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [cronjobs, jobs]
    verbs: [list, watch]
  # The image failover's lists, where that is installed.
  - apiGroups: [saffire.fairwinds.com]
    resources: [alternateimagesources]
    verbs: [list, watch]
  - apiGroups: [failover.kuik.dev]
    resources: [clusteralternateimagesources]
    verbs: [list, watch]
  # A token proves a proxy's node, or the right to export or import.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # Pull secrets are read by name. A watch of their metadata tells when to read one again.
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get, list, watch]
  # The rules for the images of custom resources.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kuik-image-rules]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [kuik.enix.io]
    resources: [repositories]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages/status, repositories/status]
    verbs: [patch]
  # A CachedImage that goes with its definition leaves its image in the store.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [cachedimages.kuik.enix.io, repositories.kuik.enix.io]
    verbs: [get]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [kuik-image-cache, zz-kuik-image-cache]
    verbs: [get, list, watch, patch]
  # A withdrawal that a lost cluster had is created again from the store.
  - apiGroups: [kuik.dev]
    resources: [imagewithdrawals]
    verbs: [get, list, watch, create]
  - apiGroups: [kuik.dev]
    resources: [imagewithdrawals/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-image-cache
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-image-cache}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuik-image-cache
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  # RBAC cannot limit `create` to a name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kuik-image-cache-webhook]
    verbs: [list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuik-image-cache
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuik-image-cache}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-image-cache-proxy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache-proxy
# It reads no Secret.
rules:
  # The authority of the cache's certificate.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [kuik-image-cache]
    verbs: [list, watch]
  # With the cache away, these tell the proxy what it may fetch.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages]
    verbs: [list]
  # It passes on nothing that is withdrawn.
  - apiGroups: [kuik.dev]
    resources: [imagewithdrawals]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-image-cache-proxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-image-cache-proxy}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache-proxy}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuik-image-cache-proxy
rules:
  # The cache's cluster IP.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuik-image-cache-proxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuik-image-cache-proxy}
subjects:
  - {kind: ServiceAccount, name: kuik-image-cache-proxy}
