apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: kuik-image-failover
  namespace: flux-system
spec:
  interval: 10m
  timeout: 5m
  sourceRef: {kind: GitRepository, name: kuik}
  path: ./kustomize/overlays/image-failover/prod
  prune: true
  images:
    - {name: kuik-image-failover, newName: registry.example/kuik-image-failover, newTag: 0.2.0}
  healthChecks:
    - {apiVersion: apps/v1, kind: Deployment, name: kuik-image-failover, namespace: kuik-image-failover}
