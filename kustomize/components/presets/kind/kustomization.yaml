# For kind. The manifests fit it as they are, so this only records the choice.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: kuik-image-cache-proxy}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kuik-image-cache-proxy
        annotations:
          kuik.enix.io/preset: kind
