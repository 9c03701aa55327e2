apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kuik-tag-policy
labels:
  - pairs:
      app.kubernetes.io/name: kuik-tag-policy
      app.kubernetes.io/part-of: kuik
resources:
  - ../../../deploy/crds/tag-policy
  - namespace.yaml
  - rbac.yaml
  - view.yaml
  - controller.yaml
