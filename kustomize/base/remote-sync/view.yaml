# Whoever has the role view, edit or admin may read these.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-remote-sync-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [config.porch.kpt.dev]
    resources: [remoterootsyncsets]
    verbs: [get, list, watch]
