apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: kuik-remote-sync
  namespace: flux-system
spec:
  interval: 10m
  timeout: 5m
  sourceRef: {kind: GitRepository, name: kuik}
  path: ./kustomize/overlays/remote-sync/prod
  prune: true
  images:
    - {name: kuik-remote-sync, newName: registry.example/kuik-remote-sync, newTag: 0.2.0}
  healthChecks:
    - {apiVersion: apps/v1, kind: Deployment, name: kuik-remote-sync, namespace: kuik-remote-sync}
