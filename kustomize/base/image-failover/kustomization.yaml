apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kuik-image-failover
labels:
  - pairs:
      app.kubernetes.io/name: kuik-image-failover
      app.kubernetes.io/part-of: kuik
resources:
  - ../../../deploy/crds/image-failover
  - namespace.yaml
  - rbac.yaml
  - view.yaml
  - controller.yaml
