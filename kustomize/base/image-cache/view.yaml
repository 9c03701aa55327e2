# Whoever has the role view, edit or admin may read these.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages, repositories, imagepeers]
    verbs: [get, list, watch]
  - apiGroups: [kuik.dev]
    resources: [imagewithdrawals]
    verbs: [get, list, watch]
