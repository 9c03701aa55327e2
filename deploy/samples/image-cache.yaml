# Keeps an image in the cache while no pod uses it.
apiVersion: kuik.enix.io/v1alpha1
kind: CachedImage
metadata:
  name: shop-web-fallback
spec:
  sourceImage: registry.example/shop/web:1.0
  retain: true
---
# Checks the moving tags of a repository every hour.
apiVersion: kuik.enix.io/v1alpha1
kind: Repository
metadata:
  name: registry.example-shop-web
spec:
  name: registry.example/shop/web
  updateInterval: 1h
  updateFilters: [":latest$"]
