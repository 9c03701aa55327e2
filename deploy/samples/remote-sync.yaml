# Applies a package to a canary cluster, and once that is ready, to every cluster labelled env=prod.
apiVersion: config.porch.kpt.dev/v1alpha1
kind: RemoteRootSyncSet
metadata:
  name: web
spec:
  clusterRefs:
    - {kind: Secret, name: canary-kubeconfig}
    - {kind: Secret, selector: env=prod, wave: 1}
  template:
    oci:
      repository: registry.example/packages/web:v1
  prune: true
  preflight: true
