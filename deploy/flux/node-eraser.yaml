apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: kuik-node-eraser
  namespace: flux-system
spec:
  interval: 10m
  timeout: 5m
  sourceRef: {kind: GitRepository, name: kuik}
  path: ./kustomize/overlays/node-eraser/prod
  prune: true
  images:
    - {name: kuik-node-eraser, newName: registry.example/kuik-node-eraser, newTag: 0.2.0}
  healthChecks:
    - {apiVersion: apps/v1, kind: Deployment, name: kuik-node-eraser, namespace: kuik-node-eraser}
