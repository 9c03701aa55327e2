# For k0s, whose containerd has paths of its own. List it after the component peers.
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
          kuik.enix.io/preset: k0s
  - target: {kind: DaemonSet, annotationSelector: kuik.enix.io/peers}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kuik-image-cache-proxy
      spec:
        template:
          spec:
            volumes:
              - {name: containerd, hostPath: {path: /run/k0s}}
              - {name: content, hostPath: {path: /var/lib/k0s/containerd/io.containerd.content.v1.content}}
