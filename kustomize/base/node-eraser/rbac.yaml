apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-node-eraser
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-node-eraser
rules:
  - apiGroups: [eraser.sh]
    resources: [imagelists]
    verbs: [list, watch]
  - apiGroups: [eraser.sh]
    resources: [imagejobs]
    verbs: [list, watch, create, delete]
  - apiGroups: [eraser.sh]
    resources: [imagelists/status, imagejobs/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Their requests tell what room a node has left.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # It tells the port in the names of images that came through the image cache.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [kuik-image-cache]
    verbs: [get]
  # For keepLastCopy: what workloads name, what the image cache has, and the pull secrets to ask registries with.
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets, replicasets]
    verbs: [list]
  - apiGroups: [batch]
    resources: [cronjobs, jobs]
    verbs: [list]
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages]
    verbs: [list]
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get]
  # The rules for the images of custom resources.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kuik-image-rules]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # What is withdrawn is removed from the nodes.
  - apiGroups: [kuik.dev]
    resources: [imagewithdrawals]
    verbs: [list, watch]
  - apiGroups: [kuik.dev]
    resources: [imagewithdrawals/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kuik-node-eraser
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-node-eraser}
subjects:
  - {kind: ServiceAccount, name: kuik-node-eraser}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuik-node-eraser
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [get, create]
  # RBAC cannot limit `create` to a name.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kuik-node-eraser-schedule]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuik-node-eraser
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuik-node-eraser}
subjects:
  - {kind: ServiceAccount, name: kuik-node-eraser}
