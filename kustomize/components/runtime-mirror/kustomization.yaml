# containerd asks the proxy first, under each image's own name. Its config_path must be /etc/containerd/certs.d.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../any-mirror
patches:
  - path: proxy.yaml
  - target: {kind: DaemonSet, name: kuik-image-cache-proxy}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --containerd-hosts-dir=/etc/containerd/certs.d}
