apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-image-failover
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-failover
rules:
  - apiGroups: [saffire.fairwinds.com]
    resources: [alternateimagesources]
    verbs: [list, watch]
  - apiGroups: [saffire.fairwinds.com]
    resources: [alternateimagesources/status]
    verbs: [patch]
  - apiGroups: [failover.kuik.dev]
    resources: [clusteralternateimagesources]
    verbs: [list, watch]
  - apiGroups: [failover.kuik.dev]
    resources: [clusteralternateimagesources/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # Pull secrets are read by name.
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get]
  # These lead from a pod to its top owner, and name the images of a rollback or a suspended Job.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  # Only the Workload strategy patches these.
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [get, list, watch, patch]
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [get, list, watch, patch]
  # They know an image's digest when no pod runs it, where the image cache is installed.
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages]
    verbs: [list, watch]
  # For spec.fill: an image whose registry is gone is copied from the image cache, as in an export.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [kuik-image-cache]
    verbs: [get]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [kuik-image-cache-export]
    verbs: [create]
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:kuik-image-cache:443"]
    verbs: [get]
  # The rules for the images of custom resources.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kuik-image-rules]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # What is withdrawn is neither moved to nor kept in a mirror.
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
  name: kuik-image-failover
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kuik-image-failover}
subjects:
  - {kind: ServiceAccount, name: kuik-image-failover}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kuik-image-failover
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kuik-image-failover
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kuik-image-failover}
subjects:
  - {kind: ServiceAccount, name: kuik-image-failover}
