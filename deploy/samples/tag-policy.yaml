apiVersion: image.toolkit.fluxcd.io/v1
kind: ImageRepository
metadata:
  name: web
spec:
  image: registry.example/shop/web
  interval: 5m
---
# The newest 1.x release that is a day old and has both platforms, once the image cache has it.
apiVersion: image.toolkit.fluxcd.io/v1
kind: ImagePolicy
metadata:
  name: web
spec:
  imageRepositoryRef:
    name: web
  policy:
    semver:
      range: 1.x
  minimumAge: 24h
  requirePlatforms: [linux/amd64, linux/arm64]
  cache: BeforeAnnouncing
