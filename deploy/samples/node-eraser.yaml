# Shows what would go if every unused image were removed, but for the newest two of each repository.
apiVersion: eraser.sh/v1
kind: ImageList
metadata:
  name: imagelist
spec:
  images: ["*"]
  keepNewest: 2
  keepLastCopy: true
  dryRun: true
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: excluded
  namespace: kuik-node-eraser
  labels:
    eraser.sh/exclude.list: "true"
data:
  excluded.json: |
    {"excluded": ["docker.io/library/*", "registry.example/shop/web:*"]}
---
# Turns the daily run on: unused images with a critical finding are removed.
apiVersion: v1
kind: ConfigMap
metadata:
  name: eraser-manager-config
  namespace: kuik-node-eraser
data:
  controller_manager_config.yaml: |
    apiVersion: eraser.sh/v1alpha3
    kind: EraserConfig
    manager:
      imageJob:
        successRatio: 0.9
        maxConcurrentNodes: 10
    components:
      scanner:
        config: |
          vulnerabilities:
            severities: [CRITICAL]
