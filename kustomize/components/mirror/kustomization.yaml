# The component runtime-mirror with no rewriting behind it, so that no pod is ever renamed.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../runtime-mirror
patches:
  - target: {kind: Deployment, name: kuik-image-cache}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --rewrite-images=false}
