# Nodes serve each other their images, and the cache fills from them. This gives each proxy containerd's socket.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - policies.yaml
  - rbac.yaml
patches:
  - path: proxy.yaml
  - target: {kind: Deployment, name: kuik-image-cache}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --peers}
  - target: {kind: DaemonSet, name: kuik-image-cache-proxy}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --containerd-socket=/run/containerd/containerd.sock}
