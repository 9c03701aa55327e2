# CRI-O asks the proxy first, under each image's own name. It needs auto_reload_registries = true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../any-mirror
patches:
  - path: proxy.yaml
  - target: {kind: DaemonSet, name: kuik-image-cache-proxy}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --crio-registries-dir=/etc/containers}
