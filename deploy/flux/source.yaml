apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: kuik
  namespace: flux-system
spec:
  interval: 10m
  # Your copy of this repository.
  url: https://git.example/platform/kuik
  ref:
    branch: main
