apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kuik-remote-sync
labels:
  - pairs:
      app.kubernetes.io/name: kuik-remote-sync
      app.kubernetes.io/part-of: kuik
resources:
  - ../../../deploy/crds/remote-sync
  - namespace.yaml
  - rbac.yaml
  - view.yaml
  - controller.yaml
