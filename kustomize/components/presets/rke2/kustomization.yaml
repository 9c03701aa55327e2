# For RKE2, whose containerd has paths of its own. List it after the components mirror and peers.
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
          kuik.enix.io/preset: rke2
  - target: {kind: DaemonSet, annotationSelector: kuik.enix.io/mirror}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: kuik-image-cache-proxy
      spec:
        template:
          spec:
            volumes:
              - {name: hosts, hostPath: {path: /var/lib/rancher/rke2/agent/etc/containerd/certs.d}}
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
              - {name: containerd, hostPath: {path: /run/k3s/containerd}}
              - {name: content, hostPath: {path: /var/lib/rancher/rke2/agent/containerd/io.containerd.content.v1.content}}
