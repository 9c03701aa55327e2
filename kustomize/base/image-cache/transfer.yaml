# The two accounts have no permission. A token of theirs only shows the cache that its bearer was allowed to ask for it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-image-cache-export
automountServiceAccountToken: false
---
# Bind it to those who may read every cached image, private ones too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache-export
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [kuik-image-cache-export]
    verbs: [create]
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:kuik-image-cache:443"]
    verbs: [get]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [kuik-image-cache]
    verbs: [get]
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages]
    verbs: [list]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuik-image-cache-import
automountServiceAccountToken: false
---
# Bind it to those who may decide what any image name resolves to.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuik-image-cache-import
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [kuik-image-cache-import]
    verbs: [create]
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:kuik-image-cache:443"]
    verbs: [create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [kuik-image-cache]
    verbs: [get]
  - apiGroups: [kuik.enix.io]
    resources: [cachedimages]
    verbs: [get, list, create, patch]
