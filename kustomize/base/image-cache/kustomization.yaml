apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kuik-image-cache
labels:
  - pairs:
      app.kubernetes.io/name: kuik-image-cache
      app.kubernetes.io/part-of: kuik
resources:
  - ../../../deploy/crds/image-cache
  - ../../../deploy/crds/withdrawals
  - namespace.yaml
  - rbac.yaml
  - view.yaml
  - transfer.yaml
  - controller.yaml
  - proxy.yaml
  - quota.yaml
  - webhook.yaml
