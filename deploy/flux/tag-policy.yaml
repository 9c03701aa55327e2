apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: kuik-tag-policy
  namespace: flux-system
spec:
  interval: 10m
  timeout: 5m
  sourceRef: {kind: GitRepository, name: kuik}
  path: ./kustomize/overlays/tag-policy/prod
  prune: true
  images:
    - {name: kuik-tag-policy, newName: registry.example/kuik-tag-policy, newTag: 0.2.0}
  healthChecks:
    - {apiVersion: apps/v1, kind: Deployment, name: kuik-tag-policy, namespace: kuik-tag-policy}
