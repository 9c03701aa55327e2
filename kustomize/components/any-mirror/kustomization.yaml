# What the components runtime-mirror, platform-mirror and crio-mirror have in common. Add one of those, and not this.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rbac.yaml
patches:
  - target: {kind: Deployment, name: kuik-image-cache}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --runtime-mirror}
