# Whoever has the role view, edit or admin may read these.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-failover-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [saffire.fairwinds.com]
    resources: [alternateimagesources]
    verbs: [get, list, watch]
  - apiGroups: [failover.kuik.dev]
    resources: [clusteralternateimagesources]
    verbs: [get, list, watch]
