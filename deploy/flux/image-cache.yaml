apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: kuik-image-cache
  namespace: flux-system
spec:
  interval: 10m
  timeout: 5m
  sourceRef: {kind: GitRepository, name: kuik}
  path: ./kustomize/overlays/image-cache/prod
  prune: true
  images:
    - {name: kuik-image-cache, newName: registry.example/kuik-image-cache, newTag: 0.2.0}
  healthChecks:
    - {apiVersion: apps/v1, kind: Deployment, name: kuik-image-cache, namespace: kuik-image-cache}
    - {apiVersion: apps/v1, kind: Deployment, name: kuik-image-cache-router, namespace: kuik-image-cache}
    - {apiVersion: apps/v1, kind: DaemonSet, name: kuik-image-cache-proxy, namespace: kuik-image-cache}
