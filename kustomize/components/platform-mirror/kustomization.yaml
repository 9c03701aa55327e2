# For nodes whose own settings name the proxy as containerd's mirror, as on GKE and Bottlerocket. No file is written.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../any-mirror
patches:
  - target: {kind: DaemonSet, name: kuik-image-cache-proxy}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --platform-mirror}
