# Whoever has the role view, edit or admin may read these.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-node-eraser-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [eraser.sh]
    resources: [imagelists, imagejobs]
    verbs: [get, list, watch]
